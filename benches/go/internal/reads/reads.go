// Package reads times the reads of a filled cache of Deployments, in the same way for each Go contender.
package reads

import (
	"os"
	"strconv"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/labels"

	"remuda/benches/internal/bench"
)

// Cache is what a contender offers. List gives the number of matches.
type Cache struct {
	Keys []*appsv1.Deployment
	Get  func(namespace, name string) string
	List func(selector labels.Selector) int
}

// Run times each read, and fails on a wrong answer.
func Run(b *testing.B, cache Cache) {
	objects := bench.Must(strconv.Atoi(os.Getenv("BENCH_OBJECTS")))
	if len(cache.Keys) != objects {
		b.Fatalf("the cache has %d objects, not %d", len(cache.Keys), objects)
	}
	b.Run("get", func(b *testing.B) {
		keys := cache.Keys[:min(100, objects)]
		for i := 0; b.Loop(); i++ {
			if key := keys[i%len(keys)]; cache.Get(key.Namespace, key.Name) != key.Name {
				b.Fatalf("no %s", key.Name)
			}
		}
	})
	list := func(selector labels.Selector, matches int) func(*testing.B) {
		return func(b *testing.B) {
			for b.Loop() {
				if found := cache.List(selector); found != matches {
					b.Fatalf("%d matches, not %d", found, matches)
				}
			}
		}
	}
	b.Run("selector", list(labels.SelectorFromSet(labels.Set{"app.kubernetes.io/part-of": "suite-0"}), 10))
	b.Run("list", list(labels.Everything(), objects))
}
