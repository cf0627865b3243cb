package main

import (
	"strings"
	"testing"
)

func TestCentsAreWholeHoweverTheyAreSpelled(t *testing.T) {
	for spelling, want := range map[string]int64{
		`1250`: 1250, `1250.0`: 1250, `"1250"`: 1250, `"1250.00"`: 1250,
		`12.5`: 0, `"1,250"`: 0, `"1.000"`: 0, `"n/a"`: 0, `null`: 0, `true`: 0, `-1`: 0, `1.0e2`: 0, `99999999999999999999`: 0,
	} {
		o, err := parseOrder([]byte(`{"id": "o", "account": "a", "cents": ` + spelling + `}`))
		if want == 0 && (err == nil || !strings.Contains(err.Error(), `"cents"`)) || want != 0 && (err != nil || o != Order{"o", "a", want, ""}) {
			t.Errorf("%s gave %+v, %v", spelling, o, err)
		}
	}
}

func TestOtherLayoutsAreNamed(t *testing.T) {
	for text, want := range map[string]string{"[": "array", `[{"id": "o"}]`: "array", "{}\r{}": "CR alone"} {
		if _, err := parseOrder([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v", text, err)
		}
	}
}
