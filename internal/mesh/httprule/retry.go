package httprule

import (
	"net/textproto"
	"slices"
	"strconv"
)

// Retry says when a route repeats a request that may have reached a program.
type Retry struct {
	// Count is the most repeats of one request.
	Count int `json:"count,omitempty"`
	// On has Envoy's names for the conditions.
	On       []string `json:"on,omitempty"`
	Statuses []int    `json:"statuses,omitempty"`
}

// Outcome is how one attempt at a request ended.
type Outcome struct {
	// Status is 0 if there was no response. Undelivered then says whether the request
	// is known not to have reached the program.
	Status      int
	Header      textproto.MIMEHeader
	Undelivered bool
}

// Covers reports whether the route allows another attempt, if any are left.
func (r Retry) Covers(o Outcome) bool {
	return slices.Contains(r.Statuses, o.Status) || slices.ContainsFunc(r.On, func(condition string) bool {
		holds, _ := o.meets(condition)
		return holds
	})
}

// IsRetryCondition reports whether a name can be used in Retry.On.
func IsRetryCondition(name string) bool {
	_, known := Outcome{}.meets(name)
	return known
}

func (o Outcome) meets(condition string) (holds, known bool) {
	switch unanswered := o.Status == 0; condition {
	case "5xx":
		return unanswered || o.Status/100 == 5, true
	case "gateway-error":
		return unanswered || isGatewayError(o.Status), true
	case "reset":
		return unanswered, true
	case "connect-failure", "refused-stream":
		return o.Undelivered, true
	case "retriable-4xx":
		return o.Status == 409, true
	case "envoy-ratelimited":
		return len(o.Header["X-Envoy-Ratelimited"]) > 0, true
	}
	code, known := map[string]string{
		"cancelled": "1", "deadline-exceeded": "4", "resource-exhausted": "8", "internal": "13", "unavailable": "14",
	}[condition]
	return known && o.Header.Get("Grpc-Status") == code, known
}

func isGatewayError(status int) bool { return 502 <= status && status <= 504 }

// Fault reports whether the attempt counts against its instance, and whether it does so
// as a gateway's failure too.
func (o Outcome) Fault() (failed, gateway bool) {
	status := EffectiveStatus(o.Status, o.Header)
	return status == 0 || status/100 == 5, status == 0 || isGatewayError(status)
}

// EffectiveStatus is status, unless fields hold a gRPC error. Then it is the status that
// Google's API guide gives that error.
func EffectiveStatus(status int, fields textproto.MIMEHeader) int {
	values := fields["Grpc-Status"]
	if status != 200 || len(values) == 0 {
		return status
	}
	statuses := [...]int{200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401}
	if code, err := strconv.Atoi(values[0]); err == nil && 0 <= code && code < len(statuses) {
		return statuses[code]
	}
	return 500
}
