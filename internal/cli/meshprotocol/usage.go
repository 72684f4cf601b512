package meshprotocol

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/consul/api"
	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/sync/errgroup"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/plan"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad/nomadapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
)

const (
	nomadTimeout     = 15 * time.Second
	parallelJobReads = 8
	// noACLs is the accessor ID that Nomad reports from 1.7 when its ACLs are off.
	noACLs = "acls-disabled"
)

// A Surveyor finds out who uses ingress gateways. Config entries are shared by
// every datacenter, so it asks each of them, and each region of Nomad.
type Surveyor struct {
	consul *Consul
	getenv func(string) string
	// gateways remembers what each version of a job declares, since Nomad's list
	// of jobs does not say and a prune surveys before each delete.
	gateways map[jobVersion][]string
}

type jobVersion struct {
	region, namespace, id string
	index                 uint64
}

// NewSurveyor returns a Surveyor for the Nomad that the NOMAD_* variables name.
func NewSurveyor(consul *Consul, getenv func(string) string) *Surveyor {
	return &Surveyor{consul: consul, getenv: getenv, gateways: map[jobVersion][]string{}}
}

// Survey returns what it could learn. Each failure is listed in Incomplete.
func (s *Surveyor) Survey(ctx context.Context) plan.Usage {
	usage := plan.Usage{Datacenters: map[string][]string{}, Jobs: map[string][]plan.Job{}}
	for _, survey := range []func(context.Context, *plan.Usage) error{s.surveyCatalog, s.surveyNomad} {
		if err := survey(ctx, &usage); err != nil {
			usage.Incomplete = append(usage.Incomplete, err.Error())
		}
	}
	return usage
}

// StillUnused returns a check for Applier that surveys again before a delete.
// Only an entry that the operator named may be deleted after an incomplete survey.
func (s *Surveyor) StillUnused(named bool) func(context.Context, plan.Step) error {
	return func(ctx context.Context, step plan.Step) error {
		usage := s.Survey(ctx)
		if users := usage.Users(step.Entry().Name); len(users) > 0 {
			return fmt.Errorf("it has just come into use by %s", strings.Join(users, " and "))
		}
		if !named && len(usage.Incomplete) > 0 {
			return errors.New(strings.Join(usage.Incomplete, "; "))
		}
		return nil
	}
}

func (s *Surveyor) surveyCatalog(ctx context.Context, usage *plan.Usage) error {
	var datacenters []string
	if _, err := s.consul.api.Raw().Query("/v1/catalog/datacenters", &datacenters, (&api.QueryOptions{}).WithContext(ctx)); err != nil {
		return fmt.Errorf("could not list Consul's datacenters: %w", explain(err))
	}
	for _, datacenter := range datacenters {
		services, err := s.consul.services(ctx, datacenter)
		if err != nil {
			usage.Incomplete = append(usage.Incomplete, fmt.Sprintf("could not read the catalog of datacenter %s: %v", datacenter, err))
		}
		for _, name := range services {
			usage.Datacenters[name] = append(usage.Datacenters[name], datacenter)
		}
	}
	return nil
}

func (s *Surveyor) surveyNomad(ctx context.Context, usage *plan.Usage) error {
	ep, err := config.NomadFromEnv(s.getenv)
	if err != nil {
		return fmt.Errorf("could not ask Nomad: %w", err)
	}
	client, err := nomadapi.New(ep)
	if err != nil {
		return fmt.Errorf("could not ask Nomad: %w", err)
	}
	var regions []string
	if err := queryNomad(ctx, client, "/v1/regions", &regions, nomad.QueryOptions{}); err != nil {
		return fmt.Errorf("could not ask Nomad at %s: %w; check NOMAD_ADDR", ep.Address, err)
	}
	if len(regions) == 0 {
		return fmt.Errorf("the Nomad agent at %s knows of no region", ep.Address)
	}
	slices.Sort(regions)
	for _, region := range regions {
		switch err := s.surveyRegion(ctx, client, region, usage); {
		case err != nil && !nomadapi.Denied(err):
			usage.Incomplete = append(usage.Incomplete, fmt.Sprintf("could not read the jobs of Nomad's region %s: %v", region, err))
		case err != nil:
			usage.Incomplete = append(usage.Incomplete, fmt.Sprintf("Nomad's region %s does not let this token read its jobs; set NOMAD_TOKEN to a management token", region))
		case !seesEveryJob(ctx, client, region):
			usage.Incomplete = append(usage.Incomplete, fmt.Sprintf("Nomad's region %s may hide namespaces from this token; set NOMAD_TOKEN to a management token", region))
		}
	}
	return nil
}

// seesEveryJob reports whether a list of jobs is sure to be whole. Nomad leaves
// out the namespaces that a token cannot read, and does not say so.
func seesEveryJob(ctx context.Context, client *nomad.Client, region string) bool {
	var token struct{ Type, AccessorID string }
	if err := queryNomad(ctx, client, "/v1/acl/token/self", &token, nomad.QueryOptions{Region: region}); err != nil {
		return strings.Contains(err.Error(), "ACL support disabled")
	}
	return token.Type == "management" || token.AccessorID == noACLs
}

func (s *Surveyor) surveyRegion(ctx context.Context, client *nomad.Client, region string, usage *plan.Usage) error {
	var jobs []nomad.JobListStub
	if err := queryNomad(ctx, client, "/v1/jobs", &jobs, nomad.QueryOptions{Region: region, Namespace: nomad.AllNamespacesNamespace}); err != nil {
		return err
	}
	// A batch job that has ended is no user, and there can be very many.
	jobs = slices.DeleteFunc(jobs, func(job nomad.JobListStub) bool {
		return job.Status == "dead" && strings.HasSuffix(job.Type, nomad.JobTypeBatch)
	})
	version := func(job nomad.JobListStub) jobVersion {
		return jobVersion{region, job.Namespace, job.ID, job.JobModifyIndex}
	}

	declared := make([][]string, len(jobs))
	reads, ctx := errgroup.WithContext(ctx)
	reads.SetLimit(parallelJobReads)
	for i, job := range jobs {
		var known bool
		if declared[i], known = s.gateways[version(job)]; !known {
			reads.Go(func() (err error) {
				declared[i], err = gatewaysOf(ctx, client, version(job))
				return err
			})
		}
	}
	err := reads.Wait()
	for i, job := range jobs {
		if err == nil {
			s.gateways[version(job)] = declared[i]
		}
		// A service job that is scaled to nothing is dead without being stopped.
		found := plan.Job{Region: region, Namespace: job.Namespace, ID: job.ID, Stopped: job.Stop && job.Status == "dead"}
		for _, name := range declared[i] {
			usage.Jobs[name] = append(usage.Jobs[name], found)
		}
	}
	return err
}

// gatewaysOf returns the names, in lower case, of a job's ingress gateways.
// Nomad names each config entry after the gateway's service.
func gatewaysOf(ctx context.Context, client *nomad.Client, v jobVersion) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, nomadTimeout)
	defer cancel()
	job, _, err := client.Jobs().Info(v.id, (&nomad.QueryOptions{Region: v.region, Namespace: v.namespace}).WithContext(ctx))
	if reply, ok := errors.AsType[nomad.UnexpectedResponseError](err); ok && reply.StatusCode() == http.StatusNotFound {
		return nil, nil // It was purged after the list was made.
	}
	if err != nil {
		return nil, fmt.Errorf("job %q in namespace %s: %w", v.id, v.namespace, neterr.Plain(err))
	}
	var names []string
	for _, group := range job.TaskGroups {
		for _, service := range group.Services {
			if c := service.Connect; c != nil && c.Gateway != nil && c.Gateway.Ingress != nil {
				names = append(names, strings.ToLower(service.Name))
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}

func queryNomad[T any](ctx context.Context, client *nomad.Client, path string, reply *T, options nomad.QueryOptions) error {
	ctx, cancel := context.WithTimeout(ctx, nomadTimeout)
	defer cancel()
	if _, err := client.Raw().Query(path, reply, options.WithContext(ctx)); err != nil {
		return neterr.Plain(err)
	}
	return nil
}
