package moe

import (
	"encoding/json"
	"errors"
	"reflect"
	"testing"

	"github.com/plait-comm/plait"
)

// FuzzPeersSpec has a peer's note come before and after this rank's.
func FuzzPeersSpec(f *testing.F) {
	own := Spec{Experts: 4, TopK: 2, Hidden: 8, MaxTokens: 1}.withDefaults(2, 1)
	for _, placement := range [][]int{own.Placement, {1, 0, 1, 0}, own.Placement[:3], nil} {
		theirs := own
		theirs.Placement = placement
		note, _ := json.Marshal(theirs)
		f.Add(note)
	}
	f.Fuzz(func(t *testing.T, note []byte) {
		var theirs Spec
		if json.Unmarshal(note, &theirs) != nil {
			return
		}
		for _, specs := range [][]Spec{{own, theirs}, {theirs, own}} {
			if err := compare("op", specs); (err == nil) != reflect.DeepEqual(own, theirs) || err != nil && !errors.Is(err, plait.ErrMismatch) {
				t.Errorf("%+v give %v", specs, err)
			}
		}
	})
}
