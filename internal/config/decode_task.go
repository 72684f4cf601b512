package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

const defaultKeyPerms = 0o600

// DecodeTask checks a job's config block and applies the defaults. Whether
// this node allows what the block asks for is a matter for package policy.
func DecodeTask(raw map[string]any) (Task, error) {
	var err error
	s := newSection(raw, TaskSchema(), "", &err)
	s.require("service", `name the Consul service that the certificate is for, as in service = "web"`)
	task := Task{
		Service:     value(s, "service", "", parseServiceName),
		Command:     s.text("command"),
		Args:        arguments(s),
		WorkDir:     value(s, "work_dir", "", parseAbsolutePath),
		Unveil:      values(s, "unveil", parseUnveil),
		Ulimits:     decodeUlimits(s),
		PidsLimit:   value(s, "pids_limit", 0, parsePidsLimit),
		DNSNames:    values(s, "dns_names", ParseDNSName),
		IPAddresses: values(s, "ip_addresses", parseIPAddress),
		KeyType:     value(s, "key_type", identity.EC256, oneOf(identity.EC256, identity.EC384, identity.RSA2048)),
		KeyPerms:    value(s, "key_perms", defaultKeyPerms, parseKeyPerms),
		PKCS12:      decodePKCS12(s),
		WorkloadAPI: s.flag("workload_api", false),
		Deliver:     decodeDeliveries(s),
		Proxy:       decodeProxy(s),
	}
	if task.Command == "" {
		s.refuse("a command", "args", "work_dir", "unveil", "ulimit", "pids_limit",
			"change_signal", "change_script", "restart_signal", "restart_timeout")
	}
	if task.WorkloadAPI && task.Command == "" {
		s.check("workload_api", errfix.With(errors.New("has no effect without a command"), "to serve another task, set workload_api in its deliver block"))
	}
	decodeReload(s, &task)
	decodeSplay(s, &task)
	decodeStagger(s, &task)
	if err != nil {
		return Task{}, fmt.Errorf("task config: %w", err)
	}
	return task, nil
}

// arguments returns the args key untouched: space and repeats matter there.
func arguments(s *section) []string {
	if !s.has("args") {
		return nil
	}
	return s.lists["args"]
}

func decodePKCS12(s *section) *PKCS12 {
	if !s.has("pkcs12") {
		return nil
	}
	block := s.block("pkcs12")
	block.require("password", `Java opens the stores with it, as in password = "changeit"`)
	password := block.texts["password"]
	if strings.ContainsFunc(password, func(r rune) bool { return r < ' ' || r > '~' }) {
		block.check("password", errfix.With(errors.New("use printable ASCII on one line"), "many Java releases take nothing else"))
	}
	return &PKCS12{Password: password}
}

func decodeDeliveries(s *section) []Deliver {
	var deliveries []Deliver
	for _, block := range s.blocks["deliver"] {
		block.require("task", "name the task of this group that gets the files")
		block.require("owner", `name the user[:group] that reads the key, by number for a container, as in owner = "999:999"`)
		workloadAPI := block.flag("workload_api", false)
		if !workloadAPI {
			block.require("change_mode", `say how that task learns of a renewed certificate: "signal", "restart" or "noop"`)
		}
		deliver := Deliver{
			Task:            value(block, "task", "", parseTaskName),
			Owner:           value(block, "owner", "", parseOwner),
			ChangeMode:      value(block, "change_mode", ChangeNoop, oneOf(ChangeSignal, ChangeRestart, ChangeNoop)),
			RootsChangeMode: value(block, "roots_change_mode", "", oneOf(ChangeSignal, ChangeRestart, ChangeNoop)),
			ReloadCheck:     decodeReloadCheck(block),
			WorkloadAPI:     workloadAPI,
		}
		deliver.ChangeSignal = decodeChangeSignal(block, deliver.Modes())
		if slices.ContainsFunc(deliveries, func(d Deliver) bool { return d.Task == deliver.Task }) {
			block.check("task", errfix.With(fmt.Errorf("%.64q is named by an earlier block too", deliver.Task), "keep one"))
		}
		deliveries = append(deliveries, deliver)
	}
	return deliveries
}
