//go:build !race

package shim

var raceSettings []string
