// Package proto holds the part of Nomad's plugin protocol that this driver
// uses. The .proto files are our own, so that no Nomad module is needed, and
// e2e/wire holds them against the descriptors inside a Nomad binary.
package proto

//go:generate go run github.com/bufbuild/buf/cmd/buf@v1.75.0 generate
