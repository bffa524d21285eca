// Package secure tests TLS on managed connections.
package secure
