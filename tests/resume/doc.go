// Package resume tests connections that outlive their links: on a simulated network,
// and with the tag netns between two network namespaces.
package resume
