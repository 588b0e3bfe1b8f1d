package main

import (
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"remuda/benches/internal/bench"
	"remuda/benches/internal/reads"
)

func BenchmarkReads(b *testing.B) {
	objects := filled(&appsv1.Deployment{})
	list := func(selector labels.Selector) []appsv1.Deployment {
		var found appsv1.DeploymentList
		bench.Check(objects.List(ctx, &found, client.MatchingLabelsSelector{Selector: selector}))
		return found.Items
	}
	var keys []*appsv1.Deployment
	for _, object := range list(labels.Everything()) {
		keys = append(keys, &object)
	}
	var object appsv1.Deployment
	reads.Run(b, reads.Cache{
		Keys: keys,
		Get: func(namespace, name string) string {
			bench.Check(objects.Get(ctx, client.ObjectKey{Namespace: namespace, Name: name}, &object))
			return object.Name
		},
		List: func(selector labels.Selector) int { return len(list(selector)) },
	})
}
