package conformance

var patternCases []testCase
