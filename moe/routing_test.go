package moe_test

import (
	"context"
	"errors"
	"testing"

	"github.com/plait-comm/plait"
	"github.com/plait-comm/plait/internal/moecheck"
	"github.com/plait-comm/plait/internal/ranktest"
	"github.com/plait-comm/plait/moe"
)

// A whole layer along an earlier route comes between the halves.
func TestRouteInHalves(t *testing.T) {
	inOneIslandAndTwo(t, func(t *testing.T, d ranktest.Device) {
		d.Run(t, 3, onLayer(smallCase(1, moe.ByExpert, 20, 0, 33), func(ctx context.Context, _ *plait.Team, ex *moe.Exchange, l *moecheck.Layer) error {
			along := func(route moe.Route, err error) error {
				if err != nil {
					return err
				}
				defer route.Release()
				batch, err := ex.Dispatch(ctx, route, l.Tokens)
				defer batch.Release()
				return errors.Join(err, ex.Combine(ctx, route, l.Results, l.Sums), l.CheckRoute(ctx, route), l.CheckBatch(ctx, batch), l.CheckSums(ctx))
			}
			earlier, err := ex.Route(ctx, l.Choices)
			if err := along(earlier, errors.Join(err, ex.SendRoute(ctx, l.Choices))); err != nil {
				return err
			}
			return along(ex.ReceiveRoute(ctx))
		}))
	})
}

func TestMisusedHalvesOfARouteLoseNothing(t *testing.T) {
	c := smallCase(1, moe.ByRank, 4, 4)
	onHost().Run(t, 2, onLayer(c, func(ctx context.Context, team *plait.Team, ex *moe.Exchange, l *moecheck.Layer) error {
		other, errOther := moe.New(ctx, team, c.Spec)
		fixed, errFixed := moe.New(ctx, team, fixedCase(1, moe.ByRank, 4, 4).Spec)
		if err := errors.Join(errOther, errFixed); err != nil {
			return err
		}
		ranktest.Want(t, fixed.SendRoute(ctx, l.Choices), plait.ErrInvalid, "call Route")

		// Bad choices are refused in the second half, which frees the team for the next route.
		errSend := ex.SendRoute(ctx, plait.Tensor{})
		_, refusal := ex.ReceiveRoute(ctx)
		ranktest.Want(t, refusal, plait.ErrInvalid, "choices")

		errOther = other.SendRoute(ctx, l.Choices)
		_, refusal = ex.ReceiveRoute(ctx)
		ranktest.Want(t, refusal, plait.ErrInvalid, "sent no route")
		_, refusal = ex.Route(ctx, l.Choices)
		ranktest.Want(t, refusal, plait.ErrInvalid, "sent but not received")

		// So does closing the exchange.
		return errors.Join(errSend, errOther, other.Close(ctx), l.Verify(ctx, ex))
	}))
}
