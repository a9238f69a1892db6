package bootstrap

import (
	"bytes"
	"context"
	"io"
	"log/slog"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/plait-comm/plait/internal/fault"
)

func TestConnectChecksArguments(t *testing.T) {
	id := NewID()
	for text, job := range map[string]Job{
		"not 0":   {ID: id},
		"not 257": {ID: id, Ranks: MaxRanks + 1},
		"rank 2":  {ID: id, Rank: 2, Ranks: 2},
		"zero":    {Ranks: 2},
	} {
		expect(t, errorOf(connect(t, job, long)), fault.ErrInvalid, nil, text)
	}
	expect(t, errorOf(connect(t, Job{ID: id, Ranks: 1}, 0)), fault.ErrInvalid, nil, "timeout")
}

func TestConnectNamesAbsentRanks(t *testing.T) {
	checkDescriptors(t)
	id := NewID()
	each(2, func(i int) {
		// One timeout is enough: the other rank is told.
		err := errorOf(connect(t, Job{ID: id, Rank: 2*i + 1, Ranks: 4}, []time.Duration{3 * short, long}[i]))
		expect(t, err, fault.ErrTimeout, []int{0, 2}, "ranks 0, 2", "PLAIT_TIMEOUT")
	})
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	expect(t, errorOf(Connect(ctx, Job{ID: id, Ranks: 2}, long, nil, newRecorder())), context.DeadlineExceeded, []int{1})
}

// lineWriter queues what is written to it.
type lineWriter chan string

func (w lineWriter) Write(p []byte) (int, error) {
	w <- string(p)
	return len(p), nil
}

func TestLongWaitIsLoggedOnce(t *testing.T) {
	lines := make(lineWriter, 100)
	g := meeting{Mesh: newMesh(Job{ID: NewID(), Rank: 1, Ranks: 3}, long, newRecorder()), log: slog.New(slog.NewTextHandler(lines, nil))}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	ended := make(chan error)
	go func() { ended <- g.hold(ctx) }()
	if line := receive(t, lines); !strings.Contains(line, `WARN msg="still waiting for ranks 0, 2 to join"`) {
		t.Errorf("logged %q", line)
	}
	time.Sleep(short)
	cancel()
	expect(t, receive(t, ended), context.Canceled, []int{0, 2})
	if len(lines) > 0 {
		t.Errorf("also logged %q", <-lines)
	}
}

func TestConnectFindsDisagreement(t *testing.T) {
	checkDescriptors(t)
	for _, c := range []struct {
		jobs  []Job
		blame []int
		text  string
	}{
		{[]Job{{Rank: 0, Ranks: 3}, {Rank: 2, Ranks: 4}, {Rank: 1, Ranks: 3}}, nil, "expects 4"},
		{[]Job{{Rank: 1, Ranks: 3}, {Rank: 1, Ranks: 3}, {Rank: 2, Ranks: 3}}, []int{1}, "claim to be rank 1"},
	} {
		id := NewID()
		each(len(c.jobs), func(i int) {
			job := c.jobs[i]
			job.ID = id
			if i == 2 {
				time.Sleep(linger / 20) // it comes after the others know
			}
			expect(t, errorOf(connect(t, job, long)), fault.ErrMismatch, c.blame, c.text)
		})
	}
}

func TestConnectAgainWithOneID(t *testing.T) {
	checkDescriptors(t)
	id := NewID()
	each(5, func(rank int) {
		for round := range byte(30) {
			m, err := connect(t, Job{ID: id, Rank: rank, Ranks: 5}, long)
			if must(t, err); err != nil {
				return
			}
			if round%3 == 0 {
				got, err := m.AllGather(t.Context(), "round", []byte{round})
				if err != nil || !bytes.Equal(bytes.Join(got, nil), bytes.Repeat([]byte{round}, 5)) {
					t.Errorf("round %d gathered %v, %v", round, got, err)
				}
			}
			if round%2 == 0 {
				must(t, m.Close())
			}
		}
	})
}

// knock connects to the listener of rank 0.
func knock(t *testing.T, id ID) (conn *net.UnixConn) {
	eventually(t, func() bool {
		conn, _ = net.DialUnix("unix", nil, &net.UnixAddr{Name: id.address(hostID{}, 0)})
		return conn != nil
	})
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func TestStraysDisturbNothing(t *testing.T) {
	checkDescriptors(t)
	id := NewID()
	joined := make(chan error)
	go func() { joined <- errorOf(connect(t, Job{ID: id, Ranks: 2}, long)) }()

	silent := knock(t, id)
	must(t, knock(t, id).Close())
	must(t, errorOf(knock(t, id).Write(bytes.Repeat([]byte("junk"), 100))))
	stranger := handshake{job: Job{ID: NewID(), Rank: 1, Ranks: 7}, own: contact{Rank: 1}, user: os.Geteuid()}
	if _, err := stranger.run(t.Context(), knock(t, id)); err == nil {
		t.Error("a rank of another job was admitted")
	}
	otherUser := handshake{job: Job{ID: id, Rank: 1, Ranks: 2}, user: os.Geteuid() + 1}
	if _, err := otherUser.run(t.Context(), knock(t, id)); err == nil || !strings.Contains(err.Error(), "belongs to user") {
		t.Errorf("a handshake with another user gave %v", err)
	}

	must(t, errorOf(connect(t, Job{ID: id, Rank: 1, Ranks: 2}, long)))
	must(t, receive(t, joined))
	must(t, errorOf(io.ReadAll(silent)))
}

func TestListenerMustProveItself(t *testing.T) {
	checkDescriptors(t)
	id := NewID()
	listener, err := net.Listen("unix", id.address(hostID{}, 0))
	if err != nil {
		t.Fatal(err)
	}
	each(2, func(i int) {
		if i == 0 { // an echo, whose hello and proof are well formed
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				_, _ = io.Copy(conn, conn)
				_ = conn.Close()
			}
			return
		}
		expect(t, errorOf(connect(t, Job{ID: id, Rank: 1, Ranks: 2}, short)), fault.ErrTimeout, []int{0})
		expect(t, errorOf(connect(t, Job{ID: id, Rank: 0, Ranks: 2}, short)), fault.ErrUnavailable, []int{0}, "is taken")
		must(t, listener.Close())
	})
}

// The dialer's meeting ends just as the listener takes it for a peer. It must then be able to say why it leaves.
func TestAHandshakeThatHasSentItsProofIsFinished(t *testing.T) {
	job := Job{ID: NewID(), Ranks: 2}
	address := job.ID.address(hostID{}, 0)
	listener, err := net.Listen("unix", address)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	ctx, adjourn := context.WithCancel(t.Context())
	defer adjourn()
	admit := func(contact) bool { adjourn(); return true }
	each(2, func(rank int) {
		open, h, ctx := listener.Accept, handshake{job: job, own: contact{Rank: uint16(rank)}, user: os.Geteuid()}, ctx
		if rank == 0 {
			h.admit, ctx = admit, t.Context()
		} else {
			open = func() (net.Conn, error) { return net.Dial("unix", address) }
		}
		conn, err := open()
		if must(t, err); err == nil {
			defer conn.Close()
			must(t, errorOf(h.run(ctx, conn)))
			must(t, errorOf(conn.Write([]byte{1})))
			must(t, errorOf(conn.Read([]byte{0})))
		}
	})
}

func BenchmarkConnect8(b *testing.B) {
	for b.Loop() {
		id := NewID()
		each(8, func(rank int) {
			m, err := Connect(b.Context(), Job{ID: id, Rank: rank, Ranks: 8}, long, nil, newRecorder())
			if err != nil {
				b.Error(err)
				return
			}
			_ = m.Close()
		})
	}
}
