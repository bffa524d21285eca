// Package combined tests every layer with every combination of a connection's features.
package combined
