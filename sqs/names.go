package sqs

import (
	"crypto/sha256"
	"encoding/hex"
	"regexp"
	"strings"
)

const (
	fifoSuffix       = ".fifo"
	deadLetterSuffix = ".dlq"
	maxQueueName     = 80 - len(fifoSuffix)
	maxTopicName     = 256 - len(fifoSuffix)
)

var (
	// A simple name has no run of punctuation, so runs are free to mean
	// something: "--" a dot, "__" the end of the topic, "___" a hash.
	simpleName  = regexp.MustCompile(`^[A-Za-z0-9]+([._-][A-Za-z0-9]+)*$`)
	punctuation = regexp.MustCompile(`[^A-Za-z0-9]+`)
)

// awsName maps a topic, or a topic and a group, to a name of at most limit
// bytes. This is version 1 of the mapping; changing it strands messages.
func awsName(limit int, parts ...string) string {
	name := strings.ReplaceAll(strings.Join(parts, "__"), ".", "--")
	simple := len(name) <= limit
	for _, part := range parts {
		simple = simple && simpleName.MatchString(part)
	}
	if simple {
		return name
	}
	sum := sha256.Sum256([]byte(strings.Join(parts, "/")))
	hint := punctuation.ReplaceAllString(name, "-")
	return hint[:min(len(hint), 40)] + "___" + hex.EncodeToString(sum[:16])
}

func (c *Config) queueName(parts ...string) string {
	return awsName(maxQueueName, parts...) + c.suffix()
}

func (c *Config) topicName(topic string) string { return awsName(maxTopicName, topic) + c.suffix() }

func (c *Config) suffix() string {
	if c.Standard {
		return ""
	}
	return fifoSuffix
}
