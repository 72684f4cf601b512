package rotate

import (
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
)

func TestMoveToAnotherProviderTakesOneWindowAndOneReload(t *testing.T) {
	for name, move := range map[string]func(*consultest.CA){
		"Vault":                     (*consultest.CA).MoveToVault,
		"a root that has an issuer": func(ca *consultest.CA) { ca.RotateToExternalRoot(false) },
		"a root with its chain":     func(ca *consultest.CA) { ca.RotateToExternalRoot(true) },
	} {
		t.Run(name, func(t *testing.T) {
			forEachIssuer(t, func(t *testing.T, w *world) {
				before := w.disk()
				move(w.ca)
				w.watch()
				w.pass(testWindow)
				if sameLeaf(w.disk(), before) {
					t.Fatal("no new leaf within the window")
				}
				w.wantReloads(1)
				w.pass(time.Hour)
				w.wantReloads(1)
				w.wantEvents()
			})
		})
	}
}
