package httprule

import (
	"net/netip"
	"strconv"
	"strings"
	"time"
)

// HashPolicy names one part of a request by which it sticks to an instance.
type HashPolicy struct {
	// One of these four is set.
	Header    string `json:"header,omitempty"`
	Cookie    string `json:"cookie,omitempty"`
	Parameter string `json:"parameter,omitempty"`
	SourceIP  bool   `json:"source_ip,omitempty"`

	// SetCookie has the proxy make a missing cookie. Without a TTL it lasts for the session.
	SetCookie  bool          `json:"set_cookie,omitempty"`
	CookieTTL  time.Duration `json:"cookie_ttl_ns,omitempty"`
	CookiePath string        `json:"cookie_path,omitempty"`
	// Terminal skips the later policies once there is a value.
	Terminal bool `json:"terminal,omitempty"`
}

// HashKey returns what to hash, which is empty if the request has none of the parts, and
// the values of Set-Cookie for its response. A new cookie is made from random.
func HashKey(policies []HashPolicy, r *Request, client netip.Addr, random uint64) (key string, cookies []string) {
	for _, p := range policies {
		var value string
		switch {
		case p.SourceIP:
			value = client.String()
		case p.Header != "":
			value = strings.Join(r.values(p.Header), ",")
		case p.Parameter != "":
			value, _ = r.parameter(p.Parameter)
		case p.Cookie != "":
			if value, _ = r.cookie(p.Cookie); value == "" && p.SetCookie {
				value = strconv.FormatUint(random, 16)
				cookies = append(cookies, p.setCookie(value))
			}
		}
		if value != "" {
			key += value + "\n"
		}
		if key != "" && p.Terminal {
			break
		}
	}
	return key, cookies
}

func (p HashPolicy) setCookie(value string) string {
	line := p.Cookie + "=" + value
	if p.CookieTTL > 0 {
		line += "; Max-Age=" + strconv.Itoa(int(p.CookieTTL.Seconds()))
	}
	if p.CookiePath != "" {
		line += "; Path=" + p.CookiePath
	}
	return line + "; HttpOnly"
}
