package version

import "testing"

func TestChoose(t *testing.T) {
	for _, c := range []struct{ linked, module, want string }{
		{"1.2.3", "v9.9.9", "1.2.3"},
		{"v1.2.3-4-gabcdef-dirty", "", "1.2.3-4-gabcdef-dirty"},
		{"", "v0.0.0-20260101000000-0123456789ab+dirty", "0.0.0-20260101000000-0123456789ab+dirty"},
		{"abcdef0", "v1.0.0", "1.0.0"},
		{"", "(devel)", development},
	} {
		if got := choose(c.linked, c.module); got != c.want {
			t.Errorf("choose(%q, %q) = %q, want %q", c.linked, c.module, got, c.want)
		}
	}
}
