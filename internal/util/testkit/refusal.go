package testkit

import (
	"os"
	"regexp"
	"testing"
)

var refusal = regexp.MustCompile(`(?i)permission denied|not permitted|read-only file system|resource busy|cross-device link`)

// IsRefusal reports whether a program's output says that the kernel refused it
// something. A path that is missing, perhaps by a slip in the test, does not count.
func IsRefusal(output string) bool { return refusal.MatchString(output) }

// Peek returns a script that prints the start of a file or directory, if it can,
// and then "looked". The test fails unless that path, which is hostPath outside
// the script's sandbox, has something to print.
func Peek(t testing.TB, hostPath, path string) string {
	t.Helper()
	if entries, _ := os.ReadDir(hostPath); len(entries) > 0 {
		return "ls -A '" + path + "/' 2>/dev/null; [ $? -lt 126 ] && echo looked"
	}
	if content, err := os.ReadFile(hostPath); len(content) == 0 {
		t.Fatalf("%s holds nothing to hide (%v)", hostPath, err)
	}
	return "head -c 8 '" + path + "' 2>/dev/null; [ $? -lt 126 ] && echo looked"
}
