package errfix

import (
	"errors"
	"fmt"
	"io/fs"
	"testing"
)

func TestSplit(t *testing.T) {
	fixable := With(fs.ErrPermission, "run it as root; or use sudo")
	for _, c := range []struct {
		err          error
		problem, fix string
	}{
		{fixable, "permission denied", "run it as root; or use sudo"},
		{fmt.Errorf("read the token: %w (twice)", fixable), "read the token: permission denied (twice)", "run it as root; or use sudo"},
		{errors.New("unknown token; it was deleted"), "unknown token; it was deleted", ""},
	} {
		if problem, fix := Split(c.err); problem != c.problem || fix != c.fix {
			t.Errorf("Split(%q) = %q, %q, want %q, %q", c.err, problem, fix, c.problem, c.fix)
		}
	}
	if !errors.Is(fixable, fs.ErrPermission) {
		t.Error("the cause is hidden from errors.Is")
	}
}
