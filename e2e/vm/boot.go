package vm

import (
	"bytes"
	"context"
	_ "embed"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
)

//go:embed init.sh
var initScript []byte

// prepare writes the guest's initial RAM disk into exchange, and returns its kernel.
func (g Guest) prepare(ctx context.Context, exchange string, argv []string) (kernel string, err error) {
	base, err := unpack(ctx, g.Arch, kernelPackage(g.Arch), "busybox-static")
	if err != nil {
		return "", err
	}
	kernel, busybox, modules, err := findBootFiles(base)
	if err != nil {
		return "", err
	}
	settings, err := g.settings(ctx, argv)
	if err != nil {
		return "", err
	}
	var disk archive
	disk.add("init", initScript)
	disk.add("settings", []byte(settings))
	for i, path := range append([]string{busybox}, modules...) {
		data, err := os.ReadFile(path)
		if err != nil {
			return "", err
		}
		name := "busybox"
		if i > 0 {
			name = fmt.Sprintf("module-%02d-%s", i, filepath.Base(path))
		}
		disk.add(name, data)
	}
	disk.add("TRAILER!!!", nil)
	return kernel, os.WriteFile(filepath.Join(exchange, "initrd"), disk.Bytes(), 0o600)
}

func findBootFiles(base string) (kernel, busybox string, modules []string, err error) {
	// Each comes after those it needs. A kernel has some of them built in.
	wanted := []string{"virtio_ring", "virtio", "virtio_pci_modern_dev", "virtio_pci_legacy_dev", "virtio_pci",
		"netfs", "fscache", "9pnet", "9pnet_virtio", "9p", "overlay", "loop", "crc16", "crc32c_generic", "mbcache", "jbd2", "ext4", "fuse",
		"inet_diag", "tcp_diag"}
	modules = make([]string, len(wanted))
	err = filepath.WalkDir(base, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		module, _, isModule := strings.Cut(entry.Name(), ".ko")
		switch i := slices.Index(wanted, module); {
		case isModule && i >= 0:
			modules[i] = path
		case strings.HasPrefix(entry.Name(), "vmlinuz-"):
			kernel = path
		case strings.HasSuffix(path, "/bin/busybox"):
			busybox = path
		}
		return nil
	})
	if err == nil && (kernel == "" || busybox == "") {
		err = fmt.Errorf("%s lacks a kernel or BusyBox: remove it to download them again", base)
	}
	return kernel, busybox, slices.DeleteFunc(modules, func(path string) bool { return path == "" }), err
}

// settings returns the shell variables and the arguments that init.sh reads.
func (g Guest) settings(ctx context.Context, argv []string) (string, error) {
	workDir, err := os.Getwd()
	if err != nil {
		return "", err
	}
	var packages string
	if len(g.Packages) > 0 {
		if packages, err = unpack(ctx, g.Arch, g.Packages...); err != nil {
			return "", err
		}
	}
	path := "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	var foreign, cgroupV1, program string
	if g.Arch == runtime.GOARCH {
		path += ":" + os.Getenv("PATH")
	} else {
		foreign = "yes"
		if strings.Contains(argv[0], "/") {
			if program, err = exec.LookPath(argv[0]); err == nil {
				program, err = filepath.Abs(program)
			}
			if err != nil {
				return "", err
			}
		}
	}
	if g.CgroupV1 {
		cgroupV1 = "yes"
	}
	var script strings.Builder
	for name, value := range map[string]string{
		"foreign": foreign, "cgroup_v1": cgroupV1, "packages": packages,
		"work_dir": workDir, "module": moduleAround(workDir), "program": program,
	} {
		fmt.Fprintf(&script, "%s=%s\n", name, quote(value))
	}
	script.WriteString("set --")
	for _, word := range slices.Concat([]string{"PATH=" + path, "HOME=/root", insideVariable + "=1"}, g.Env, argv) {
		script.WriteString(" " + quote(word))
	}
	return script.String() + "\n", nil
}

func moduleAround(workDir string) string {
	for dir := workDir; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir
		}
	}
	return workDir
}

func quote(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }

// archive is a cpio archive in the "newc" format, of executable files.
type archive struct{ bytes.Buffer }

func (a *archive) add(name string, data []byte) {
	const regularExecutable = 0o100755
	a.WriteString("070701")
	for _, field := range []int{0, regularExecutable, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0} {
		fmt.Fprintf(a, "%08x", field)
	}
	for _, part := range [][]byte{[]byte(name + "\x00"), data} {
		a.Write(part)
		a.Write(make([]byte, -a.Len()&3))
	}
}
