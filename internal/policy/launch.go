package policy

import (
	"cmp"
	"regexp"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
)

// Nomad never sends a driver the parent of a periodic or dispatched launch, so
// we read it from the launch's ID. That gives nothing away: whoever may submit a
// job with such an ID may submit its parent too.
var (
	periodicID = regexp.MustCompile(`(?s)^(.+)/periodic-\d+$`)
	// The optional part is the text of "nomad job dispatch -id-prefix-template".
	dispatchedID = regexp.MustCompile(`(?s)^(.+)/dispatch-(?:.+-)?\d+-[0-9a-f]{8}$`)
)

// SubmittedID returns the ID of the job as it was submitted, which for a launch is its
// parent's. A job that is both parameterized and periodic is dispatched first.
func SubmittedID(job nomad.Task) string {
	id := cmp.Or(job.ParentJobID, job.JobID)
	if launch := periodicID.FindStringSubmatch(id); launch != nil {
		id = launch[1]
	}
	// A second marker may come from the prefix, with which someone who may only
	// dispatch could otherwise choose the parent.
	if launch := dispatchedID.FindStringSubmatch(id); launch != nil && strings.Count(id, "/dispatch-") == 1 {
		id = launch[1]
	}
	return id
}
