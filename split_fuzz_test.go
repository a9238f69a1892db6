package plait

import (
	"slices"
	"testing"
)

// FuzzStrides gives the even ranks of six one progression, and the odd ranks another.
func FuzzStrides(f *testing.F) {
	f.Add(0, 2, 3, 1, 2, 3)
	f.Add(0, 2, 2, 0, 0, 0)
	f.Add(0, 1<<62, 5, -1, 1, 1<<62)
	f.Fuzz(func(t *testing.T, start, stride, size, oddStart, oddStride, oddSize int) {
		all := slices.Repeat([]progression{{start, stride, size}, {oddStart, oddStride, oddSize}}, 3)
		if checkProgressions("op", all) != nil {
			return
		}
		for _, p := range all {
			members := p.ranks()
			if !slices.IsSorted(members) || len(slices.Compact(members)) != p.Size || slices.ContainsFunc(members, func(rank int) bool { return all[rank] != p }) {
				t.Errorf("%v passed, with the team %v", all, members)
			}
		}
	})
}
