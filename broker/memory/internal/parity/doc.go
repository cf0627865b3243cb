// Package parity tests the in-memory broker's copies of the real brokers' limits.
// It stands apart so that only this test links every client.
package parity
