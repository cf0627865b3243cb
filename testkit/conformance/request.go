package conformance

var requestCases []testCase
