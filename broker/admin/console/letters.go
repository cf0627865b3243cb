package console

import (
	"encoding/json"
	"net/http"
	"time"
	"unicode/utf8"

	"github.com/ferry/ferry/broker/admin"
)

// What the page gets of a cause's letters. The command's export has no limits.
const (
	shownLetters = 25
	shownBytes   = 64 << 10
)

func selectionOf(r *http.Request) admin.Selection {
	query := r.URL.Query()
	return admin.Selection{Topic: query.Get("topic"), Group: query.Get("group"), Filter: admin.Filter{Cause: query.Get("cause")}}
}

// takeTime lifts the server's write timeout, which is for the service's own requests.
func takeTime(w http.ResponseWriter, d time.Duration) {
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(d))
}

func (c *Console) serveCauses(w http.ResponseWriter, r *http.Request) error {
	takeTime(w, time.Hour)
	causes, err := c.client.Causes(r.Context(), selectionOf(r))
	if err != nil {
		return err
	}
	return writeJSON(w, map[string]any{"version": admin.FormatVersion, "causes": append([]admin.Cause{}, causes...)})
}

type shownLetter struct {
	Letter    admin.Letter `json:"letter"`
	BodyBytes int          `json:"body_bytes"`
	Cut       bool         `json:"cut"`
}

func (c *Console) serveLetters(w http.ResponseWriter, r *http.Request) error {
	takeTime(w, time.Hour)
	letters := []shownLetter{}
	for l, err := range c.client.Letters(r.Context(), selectionOf(r)) {
		if err != nil {
			return err
		}
		if letters = append(letters, shorten(l)); len(letters) == shownLetters {
			break
		}
	}
	return writeJSON(w, map[string]any{"version": admin.FormatVersion, "letters": letters})
}

func shorten(l admin.Letter) shownLetter {
	m := *l.Message
	size, end := len(m.Body), shownBytes
	if size > shownBytes {
		for end > shownBytes-utf8.UTFMax && !utf8.RuneStart(m.Body[end]) { // so that text stays text
			end--
		}
		m.Body, l.Message = m.Body[:end], &m
	}
	return shownLetter{l, size, size > shownBytes}
}

// An update is one line of a redrive's answer. The last has the Result.
type update struct {
	Version  int             `json:"version"`
	Progress *admin.Progress `json:"progress,omitempty"`
	Result   *admin.Result   `json:"result,omitempty"`
	Error    string          `json:"error,omitempty"`
}

// serveRedrive works for as long as its request lasts. Leaving the page stops it, and loses nothing.
func (c *Console) serveRedrive(w http.ResponseWriter, r *http.Request) error {
	var request struct {
		Topic, Group, Cause, Ref string
		All                      bool
		Rate                     float64
	}
	decoder := json.NewDecoder(http.MaxBytesReader(w, r.Body, 16<<10))
	decoder.DisallowUnknownFields()
	switch {
	case c.readOnly:
		return refuse(http.StatusForbidden, "this console is read-only")
	case r.Header.Get("Content-Type") != "application/json": // which no other site's form can send
		return refuse(http.StatusUnsupportedMediaType, "send application/json")
	case decoder.Decode(&request) != nil, request.All == (request.Cause+request.Ref != ""), request.Rate < 0:
		return refuse(http.StatusBadRequest, `send "topic", "group", one of "cause", "ref" and "all", and perhaps a positive "rate"`)
	}
	scope := admin.Scope{Topic: request.Topic, Group: request.Group}
	if _, busy := c.redriving.LoadOrStore(scope, true); busy {
		return refuse(http.StatusConflict, "this group is being redriven already")
	}
	defer c.redriving.Delete(scope)

	send := func(u update) {
		takeTime(w, time.Minute)
		u.Version = admin.FormatVersion
		if writeJSON(w, u) == nil { // otherwise the client has gone, which ends the context
			_ = http.NewResponseController(w).Flush()
		}
	}
	selection := admin.Selection{Topic: scope.Topic, Group: scope.Group, Filter: admin.Filter{Cause: request.Cause, ID: request.Ref}}
	takeTime(w, time.Hour)
	result, err := c.client.Redrive(r.Context(), selection, admin.Run{Rate: request.Rate, Progress: func(p admin.Progress) {
		send(update{Progress: &p})
		takeTime(w, time.Hour)
	}})
	c.log.Info("ferry: a redrive from the console", "topic", scope.Topic, "group", scope.Group, "cause", request.Cause, "ref", request.Ref,
		"client", r.RemoteAddr, "redriven", result.Done, "error", err)
	c.sampler.expire()
	send(update{Result: &result, Error: describe(err)})
	return nil
}
