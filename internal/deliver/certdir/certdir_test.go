package certdir

import (
	"bytes"
	"crypto"
	"crypto/x509"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"software.sslmate.com/src/go-pkcs12"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs/taskfstest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// task is a task's directory as Nomad leaves it.
type task struct {
	allocDir string
	options  Options
}

func newTask(t testing.TB) task {
	t.Helper()
	k := task{allocDir: t.TempDir(), options: Options{Owner: taskfs.Owner{UID: os.Geteuid(), GID: os.Getegid()}}}
	if os.Geteuid() == 0 {
		k.options.Owner.UID, k.options.Owner.GID = 81234, 81235
	}
	testkit.Must(t, os.MkdirAll(k.path(".."), 0o777))
	return k
}

func (k task) dir() *Dir { return New(k.allocDir, "web", k.options) }

func (k task) path(name string) string { return filepath.Join(k.allocDir, "web/secrets/tls", name) }

func (k task) read(name string) []byte {
	data, _ := os.ReadFile(k.path(name))
	return data
}

func (k task) holds(bundle *identity.Bundle) bool {
	return bytes.Equal(k.read(certFile), bundle.ChainPEM()) && bytes.Equal(k.read(keyFile), bundle.KeyPEM()) &&
		bytes.Equal(k.read(caFile), bundle.Roots().PEM()) && bytes.Equal(k.read(combinedFile), append(bundle.KeyPEM(), bundle.ChainPEM()...))
}

func (k task) sets() []string {
	dirs, _ := filepath.Glob(k.path("..leaf-*"))
	return dirs
}

func (k task) publish(t testing.TB, dir *Dir, bundle *identity.Bundle, wantWritten bool) {
	t.Helper()
	written, err := dir.Publish(bundle)
	testkit.Must(t, err)
	if written != wantWritten || !k.holds(bundle) {
		t.Fatalf("Publish: written %t, want %t; the files hold the bundle: %t", written, wantWritten, k.holds(bundle))
	}
}

func TestLayoutOwnersAndModes(t *testing.T) {
	for asked, keyPerms := range map[fs.FileMode]fs.FileMode{0: 0o600, 0o640: 0o640, 0o400: 0o400} {
		k := newTask(t)
		k.options.KeyPerms, k.options.PKCS12 = asked, &config.PKCS12{Password: "changeit"}
		k.publish(t, k.dir(), consultest.NewCA(t).Bundle("web"), true)

		for name, mode := range map[string]fs.FileMode{
			"cert.pem": 0o644, "ca.pem": 0o644, "truststore.p12": 0o644,
			"key.pem": keyPerms, "combined.pem": keyPerms, "keystore.p12": keyPerms,
			".": fs.ModeDir | 0o755, "..data": fs.ModeDir | 0o755,
		} {
			info, err := os.Stat(k.path(name))
			testkit.Must(t, err)
			if stat := info.Sys().(*syscall.Stat_t); info.Mode() != mode || int(stat.Uid) != k.options.Owner.UID || int(stat.Gid) != k.options.Owner.GID {
				t.Errorf("%s is %v %d:%d, want %v and the task's", name, info.Mode(), stat.Uid, stat.Gid, mode)
			}
			if target, _ := os.Readlink(k.path(name)); mode.IsRegular() && target != "..data/"+name {
				t.Errorf("%s links to %q, want it to go through ..data", name, target)
			}
		}
	}
}

func TestEnvNamesEachFile(t *testing.T) {
	bundle := consultest.NewCA(t).Bundle("web")
	want := map[string]string{
		"LEAF_DIR": "/s/tls", "LEAF_SPIFFE_ID": bundle.Certificate().URIs[0].String(),
		"LEAF_CERT_FILE": "/s/tls/cert.pem", "LEAF_KEY_FILE": "/s/tls/key.pem",
		"LEAF_CA_FILE": "/s/tls/ca.pem", "LEAF_COMBINED_FILE": "/s/tls/combined.pem",
	}
	if diff := cmp.Diff(want, Env("/s", bundle, false)); diff != "" {
		t.Error(diff)
	}
	want["LEAF_KEYSTORE_FILE"], want["LEAF_TRUSTSTORE_FILE"] = "/s/tls/keystore.p12", "/s/tls/truststore.p12"
	if diff := cmp.Diff(want, Env("/s", bundle, true)); diff != "" {
		t.Error(diff)
	}
}

// e2e/examples opens the stores with Java itself.
func TestStoresHoldTheKeyChainAndEveryRoot(t *testing.T) {
	ca := consultest.NewCA(t)
	ca.Rotate(true)
	ca.Rotate(true)
	k, bundle := newTask(t), ca.Bundle("web")
	k.options.PKCS12 = &config.PKCS12{Password: "changeit"}
	k.publish(t, k.dir(), bundle, true)

	key, cert, rest, err := pkcs12.DecodeChain(k.read(keystoreFile), "changeit")
	testkit.Must(t, err)
	stored, err := identity.Assemble(identity.Leaf{Key: key.(crypto.Signer), Chain: append([]*x509.Certificate{cert}, rest...)}, bundle.Roots())
	testkit.Must(t, err)
	if stored.Fingerprint() != bundle.Fingerprint() {
		t.Error("the keystore holds another chain")
	}
	roots, err := pkcs12.DecodeTrustStore(k.read(truststoreFile), "changeit")
	testkit.Must(t, err)
	if len(roots) != 3 || !slices.EqualFunc(roots, bundle.Roots().Certificates(), (*x509.Certificate).Equal) {
		t.Errorf("the truststore holds %d roots, want the bundle's 3", len(roots))
	}
}

func TestIntactFilesAreNotWrittenAgainEvenByANewPlugin(t *testing.T) {
	k, bundle := newTask(t), consultest.NewCA(t).Bundle("web")
	k.options.PKCS12 = &config.PKCS12{Password: "changeit"}
	dir := k.dir()
	k.publish(t, dir, bundle, true)
	for _, dir := range []*Dir{dir, k.dir()} {
		dir.beforeStep = func() { t.Error("an intact directory was changed") }
		k.publish(t, dir, bundle, false)
	}
}

func TestAnyDamageIsRepairedAndSteersNothing(t *testing.T) {
	ca := consultest.NewCA(t)
	bundle, next := ca.Bundle("web"), ca.Bundle("web")
	damage := taskfstest.NewOutside(t).Leftovers()
	damage["nothing"] = func(string) error { return nil }
	damage["other content"] = func(path string) error { return os.WriteFile(path, []byte("x"), 0o600) }
	damage["full directory"] = func(path string) error { return os.MkdirAll(path+"/a/b", 0o700) }

	for kind, leave := range damage {
		for _, name := range []string{".", "key.pem", "..data", "the bundle", "..data/key.pem", reserveFile} {
			t.Run(kind+" for "+name, func(t *testing.T) {
				k := newTask(t)
				dir := k.dir()
				k.publish(t, dir, bundle, true)
				path := k.path(name)
				if name == "the bundle" {
					path = k.sets()[0]
				}
				testkit.Must(t, os.RemoveAll(path))
				testkit.Must(t, leave(path))

				k.publish(t, dir, bundle, name != reserveFile)
				k.publish(t, dir, bundle, false)
				k.publish(t, dir, next, true)
			})
		}
	}
}

func TestSubtleDamageIsRepaired(t *testing.T) {
	bundle := consultest.NewCA(t).Bundle("web")
	for kind, harm := range map[string]func(k task) error{
		"key made public":  func(k task) error { return os.Chmod(k.path(keyFile), 0o644) },
		"directory closed": func(k task) error { return os.Chmod(k.path("."), 0) },
		"root appended": func(k task) error {
			return os.WriteFile(k.path(caFile), append(k.read(caFile), bundle.ChainPEM()...), 0)
		},
		"same length": func(k task) error { return os.WriteFile(k.path(caFile), bytes.ToLower(k.read(caFile)), 0) },
		"huge file":   func(k task) error { return os.Truncate(k.path(caFile), 1<<40) },
	} {
		t.Run(kind, func(t *testing.T) {
			k := newTask(t)
			k.publish(t, k.dir(), bundle, true)
			testkit.Must(t, harm(k))
			k.publish(t, k.dir(), bundle, true)
			k.publish(t, k.dir(), bundle, false)
		})
	}
}

func TestALinkInPlaceOfSecretsIsRefused(t *testing.T) {
	k := newTask(t)
	testkit.Must(t, os.Remove(k.path("..")))
	testkit.Must(t, os.Symlink(taskfstest.NewOutside(t).Dir, k.path("..")))
	if _, err := k.dir().Publish(consultest.NewCA(t).Bundle("web")); err == nil {
		t.Error("Publish succeeded")
	}
}

func TestATemplatesFileInTheSameDirectoryStays(t *testing.T) {
	k, ca := newTask(t), consultest.NewCA(t)
	testkit.Must(t, os.Mkdir(k.path("."), 0o755))
	testkit.Must(t, os.WriteFile(k.path("dhparam.pem"), []byte("mine"), 0o644))
	dir := k.dir()
	k.publish(t, dir, ca.Bundle("web"), true)
	k.publish(t, dir, ca.Bundle("web"), true)
	if string(k.read("dhparam.pem")) != "mine" {
		t.Error("the template's file is gone")
	}
}

func TestRootsPrivateDirectoryIsNotOpenedUpByRenamingItToTLS(t *testing.T) {
	testkit.NeedRoot(t, "to mount or to change owners")
	k := newTask(t)
	testkit.Must(t, os.Mkdir(k.path("."), 0o700))
	testkit.Must(t, os.WriteFile(k.path("token"), nil, 0o644))
	k.publish(t, k.dir(), consultest.NewCA(t).Bundle("web"), true)

	kept, _ := filepath.Glob(k.path("../*/token"))
	if len(kept) != 1 {
		t.Fatalf("root's file is at %q, want it kept", kept)
	}
	info, err := os.Stat(filepath.Dir(kept[0]))
	testkit.Must(t, err)
	if info.Mode().Perm() != 0o700 || info.Sys().(*syscall.Stat_t).Uid != 0 {
		t.Errorf("root's directory became %v", info.Mode())
	}
}
