package wire

import (
	"fmt"
	"strings"
)

const (
	maxName  = 200
	maxRoute = 200
)

// DeadLetterTopic is a group's default dead-letter topic.
func DeadLetterTopic(topic, group string) string { return topic + "." + group + ".dlq" }

// IsDeadLetterTopic reports whether a name has the form that DeadLetterTopic gives.
func IsDeadLetterTopic(name string) bool {
	return strings.HasSuffix(name, ".dlq") && strings.Count(name, ".") >= 2
}

// CheckName reports a topic or group name that some broker could not take.
func CheckName(what, name string) error {
	switch {
	case name == "":
		return fmt.Errorf("the %s is empty: give it a name", what)
	case len(name) > maxName:
		return fmt.Errorf("the %s %.40q... has %d bytes: use at most %d", what, name, len(name), maxName)
	}
	for word := range strings.SplitSeq(name, ".") {
		if word == "" || strings.ContainsFunc(word, notInName) {
			return fmt.Errorf("the %s %q is not allowed: use words of ASCII letters, digits, '_' and '-', joined by dots; "+
				"the driver's options reach existing topology of any name", what, name)
		}
	}
	return nil
}

func notInName(r rune) bool {
	return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && r != '_' && r != '-'
}

// CheckRoute reports a route that is neither empty nor dotted words.
func CheckRoute(route string) error {
	if route == "" {
		return nil
	}
	if len(route) > maxRoute {
		return fmt.Errorf("the Route has %d bytes: use at most %d", len(route), maxRoute)
	}
	for word := range strings.SplitSeq(route, ".") {
		if !isRouteWord(word) {
			return fmt.Errorf("the Route %q is not allowed: use words of printable ASCII without spaces, '*', '>' or '#', joined by dots", route)
		}
	}
	return nil
}

// CheckPattern reports a filter that is not a route with wildcards.
func CheckPattern(pattern string) error {
	if len(pattern) > maxRoute {
		return fmt.Errorf("a Filter has %d bytes: use at most %d", len(pattern), maxRoute)
	}
	words := strings.Split(pattern, ".")
	for i, word := range words {
		if !isRouteWord(word) && word != "*" && (word != ">" || i < len(words)-1) {
			return fmt.Errorf(`the Filter %q is not allowed: use dotted words, "*" for one word, and a final ">" for one or more`, pattern)
		}
	}
	return nil
}

func isRouteWord(word string) bool {
	return word != "" && !strings.ContainsFunc(word, func(r rune) bool {
		return r <= ' ' || r > '~' || r == '*' || r == '>' || r == '#'
	})
}

// Matches reports whether a route passes a filter. An empty filter passes all.
func Matches(filter []string, route string) bool {
	for _, pattern := range filter {
		if matches(pattern, route) {
			return true
		}
	}
	return len(filter) == 0
}

func matches(pattern, route string) bool {
	for route != "" {
		want, patternRest, morePattern := strings.Cut(pattern, ".")
		word, routeRest, moreRoute := strings.Cut(route, ".")
		switch {
		case want == ">":
			return true
		case want != "*" && want != word:
			return false
		case !morePattern || !moreRoute:
			return morePattern == moreRoute
		}
		pattern, route = patternRest, routeRest
	}
	return false
}
