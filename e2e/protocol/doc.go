// Package protocol tests the protocol commands against real Consul and Nomad.
package protocol
