package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	// maxValue is the most that Valkey takes by default.
	maxValue = 512 << 20
	// lifetime removes the keys of a run that was interrupted.
	lifetime = time.Hour
	// A pipeline has smallValues values of a few bytes, and then one of each size.
	smallValues = 2000
)

// check stores values under keys of its own, reads them back and deletes them.
func check(ctx context.Context, client *redis.Client, largest int) error {
	prefix := "rdmareactor:" + rand.Text()
	var sizes []int
	for size := 1; size < largest; size = 8*size + 1 {
		sizes = append(sizes, size)
	}
	sizes = append(sizes, largest)
	for _, size := range sizes {
		err := setAndGet(ctx, client, prefix, size)
		if err != nil {
			return fmt.Errorf("a value of %d bytes: %w", size, err)
		}
	}
	err := pipeline(ctx, client, prefix, sizes)
	if err != nil {
		return fmt.Errorf("a pipeline: %w", err)
	}
	return nil
}

func randomValue(size int) []byte {
	value := make([]byte, size)
	_, _ = rand.Read(value)
	return value
}

func setAndGet(ctx context.Context, client *redis.Client, key string, size int) error {
	value := randomValue(size)
	err := client.Set(ctx, key, value, lifetime).Err()
	if err != nil {
		return err
	}
	return verify(client.Get(ctx, key), value)
}

// pipeline writes all its commands before it reads a reply.
func pipeline(ctx context.Context, client *redis.Client, key string, sizes []int) error {
	var (
		values  [][]byte
		replies []*redis.StringCmd
	)
	for i := range smallValues {
		values = append(values, randomValue(1+i%sizes[min(2, len(sizes)-1)]))
	}
	for _, size := range sizes {
		values = append(values, randomValue(size))
	}
	commands := client.Pipeline()
	for _, value := range values {
		commands.Set(ctx, key, value, lifetime)
		replies = append(replies, commands.Get(ctx, key))
	}
	commands.Del(ctx, key)
	_, err := commands.Exec(ctx)
	for i := 0; i < len(values) && err == nil; i++ {
		err = verify(replies[i], values[i])
	}
	return err
}

func verify(reply *redis.StringCmd, want []byte) error {
	got, err := reply.Bytes()
	if err == nil && !bytes.Equal(got, want) {
		return fmt.Errorf("the server returned %d bytes that are not the %d which were set", len(got), len(want))
	}
	return err
}
