//go:build long

package protocol

import "testing"

func TestLongConsulAcceptsEveryPlannedStep(t *testing.T) { acceptsEveryStep(t, 1000, 500) }

func TestLongFaultAtEachStepLosesNothing(t *testing.T) { losesNothing(t, 1000, 20) }
