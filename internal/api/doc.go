// Package api has only tests, which hold the exported API to the promises in api.txt.
package api
