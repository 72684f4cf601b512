package cluster

import "testing"

func TestWidestGap(t *testing.T) {
	for name, c := range map[string]struct {
		taken []int
		want  UserRange
	}{
		"none taken":        {nil, UserRange{10, 14}},
		"only outside":      {[]int{0, 9, 15, 65534}, UserRange{10, 14}},
		"at the start":      {[]int{13}, UserRange{10, 12}},
		"at the end":        {[]int{11, 11}, UserRange{12, 14}},
		"between, unsorted": {[]int{14, 10}, UserRange{11, 13}},
		"all taken":         {[]int{10, 11, 12, 13, 14}, UserRange{10, 14}},
	} {
		if got := (UserRange{10, 14}).widestGap(c.taken); got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}
