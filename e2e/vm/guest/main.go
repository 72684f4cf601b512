// Command guest runs a command in a throw-away Linux guest and exits as it did.
// It suits go test -exec. NOMAD_BIN, CONSUL_BIN, CI and the LEAF_ variables pass
// into the guest.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/vm"
)

func main() { os.Exit(run()) }

func run() int {
	guest := vm.Guest{Output: os.Stdout}
	flag.StringVar(&guest.Arch, "arch", "", "amd64 or arm64 (default: the host's)")
	flag.BoolVar(&guest.CgroupV1, "cgroup-v1", false, "mount cgroup v1 instead of v2")
	flag.IntVar(&guest.MemoryMB, "memory", 0, "memory in MiB (default 1024)")
	packages := flag.String("packages", "", "Debian packages to unpack in the guest, separated by commas")
	flag.Parse()
	if flag.NArg() == 0 {
		fmt.Fprintln(os.Stderr, "usage: guest [flags] COMMAND [ARG...]")
		flag.PrintDefaults()
		return 2
	}
	guest.Packages = strings.FieldsFunc(*packages, func(r rune) bool { return r == ',' })
	guest.Env = slices.DeleteFunc(os.Environ(), func(variable string) bool {
		name, _, _ := strings.Cut(variable, "=")
		return !strings.HasPrefix(name, "LEAF_") && !slices.Contains([]string{"NOMAD_BIN", "CONSUL_BIN", "CI"}, name)
	})
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	code, err := guest.Run(ctx, flag.Args()...)
	if err != nil {
		fmt.Fprintln(os.Stderr, "guest:", err)
		return 125
	}
	return code
}
