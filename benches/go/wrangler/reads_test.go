package main

import (
	"testing"

	"k8s.io/apimachinery/pkg/labels"

	"remuda/benches/internal/bench"
	"remuda/benches/internal/reads"
)

func BenchmarkReads(b *testing.B) {
	objects := filled(deployments)
	reads.Run(b, reads.Cache{
		Keys: bench.Must(objects.List("", labels.Everything())),
		Get:  func(namespace, name string) string { return bench.Must(objects.Get(namespace, name)).Name },
		List: func(selector labels.Selector) int { return len(bench.Must(objects.List("", selector))) },
	})
}
