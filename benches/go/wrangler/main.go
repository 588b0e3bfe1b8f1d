// The wrangler contender. Its caches drop managedFields.
package main

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/rancher/lasso/pkg/controller"
	"github.com/rancher/wrangler/v3/pkg/apply"
	"github.com/rancher/wrangler/v3/pkg/generic"
	"github.com/rancher/wrangler/v3/pkg/schemes"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"remuda/benches/internal/bench"
	"remuda/benches/internal/widget"
)

var ctx = context.Background()

func main() {
	switch args := os.Args[1:]; {
	case len(args) == 2 && args[0] == "cache" && args[1] == "deployments":
		cache(deployments, func(d *appsv1.Deployment) int { return bench.Images(&d.Spec.Template.Spec) })
	case len(args) == 2 && args[0] == "cache" && args[1] == "pods":
		cache(pods, func(p *corev1.Pod) int { return bench.Images(&p.Spec) })
	case len(args) == 2 && args[0] == "cache" && args[1] == "widgets":
		cache(widgets, func(w *widget.Widget) int { return len(w.Spec.Image) })
	case len(args) == 3 && args[0] == "operator":
		operator(newFactory(args[1]), bench.NewTally(args[2]))
	case len(args) == 3 && args[0] == "latency":
		latency(newFactory(args[1]), bench.NewTally(args[2]))
	case len(args) == 2 && args[0] == "watches":
		watches(bench.Watched(args[1]))
	default:
		bench.Check(fmt.Errorf("unknown job %q", args))
	}
}

func newFactory(namespace string) controller.SharedControllerFactory {
	for _, add := range []func(*runtime.Scheme) error{appsv1.AddToScheme, corev1.AddToScheme, widget.AddToScheme} {
		bench.Check(schemes.Register(add))
	}
	options := &generic.FactoryOptions{Namespace: namespace}
	return bench.Must(generic.NewFactoryFromConfigWithOptions(bench.Config(), options)).ControllerFactory()
}

// stripped is the controller that wrangler generates for a kind, with a transform on its informer.
func stripped[T generic.RuntimeMetaObject, L runtime.Object](
	factory controller.SharedControllerFactory, kind schema.GroupVersionKind, plural string,
) *generic.Controller[T, L] {
	made := generic.NewController[T, L](kind, plural, true, factory)
	bench.Check(made.Informer().SetTransform(func(object any) (any, error) {
		if object, ok := object.(metav1.Object); ok {
			object.SetManagedFields(nil)
		}
		return object, nil
	}))
	return made
}

func deployments(f controller.SharedControllerFactory) *generic.Controller[*appsv1.Deployment, *appsv1.DeploymentList] {
	return stripped[*appsv1.Deployment, *appsv1.DeploymentList](f, appsv1.SchemeGroupVersion.WithKind("Deployment"), "deployments")
}

func pods(f controller.SharedControllerFactory) *generic.Controller[*corev1.Pod, *corev1.PodList] {
	return stripped[*corev1.Pod, *corev1.PodList](f, corev1.SchemeGroupVersion.WithKind("Pod"), "pods")
}

func widgets(f controller.SharedControllerFactory) *generic.Controller[*widget.Widget, *widget.WidgetList] {
	return stripped[*widget.Widget, *widget.WidgetList](f, widget.Kind, "widgets")
}

func filled[T generic.RuntimeMetaObject, L runtime.Object](
	kind func(controller.SharedControllerFactory) *generic.Controller[T, L],
) generic.CacheInterface[T] {
	factory := newFactory("")
	objects := kind(factory).Cache()
	bench.Check(factory.SharedCacheFactory().Start(ctx))
	factory.SharedCacheFactory().WaitForCacheSync(ctx)
	return objects
}

func cache[T generic.RuntimeMetaObject, L runtime.Object](
	kind func(controller.SharedControllerFactory) *generic.Controller[T, L], images func(T) int,
) {
	objects := filled(kind)
	fmt.Println("ready")
	bench.Answer(func() string {
		var digest bench.Digest
		for _, object := range bench.Must(objects.List("", labels.Everything())) {
			digest.Add(object, images(object))
		}
		return digest.String()
	})
}

// operator does what a generated generating handler does. Like one, it does not run when a child changes.
func operator(factory controller.SharedControllerFactory, tally *bench.Tally) {
	parents := widgets(factory)
	children := stripped[*corev1.ConfigMap, *corev1.ConfigMapList](factory, corev1.SchemeGroupVersion.WithKind("ConfigMap"), "configmaps")
	sets := bench.Must(apply.NewForConfig(bench.Config())).
		WithCacheTypes(children).WithSetID("widget").WithSetOwnerReference(true, false).WithRateLimiting(1e6)
	parents.OnChange(ctx, "widget", func(_ string, parent *widget.Widget) (*widget.Widget, error) {
		if parent == nil {
			return nil, nil
		}
		tally.Note(time.Now(), parent)
		var wanted []runtime.Object
		for _, part := range widget.Parts {
			wanted = append(wanted, parent.Child(part))
		}
		if err := sets.WithOwner(parent).ApplyObjects(wanted...); err != nil || parent.Status == parent.Converged() {
			return parent, err
		}
		parent = parent.DeepCopy()
		parent.Status = parent.Converged()
		return parents.UpdateStatus(parent)
	})
	bench.Check(factory.Start(ctx, bench.Workers))
	bench.Answer(tally.Delays)
}

func latency(factory controller.SharedControllerFactory, tally *bench.Tally) {
	deployments(factory).OnChange(ctx, "latency", func(_ string, object *appsv1.Deployment) (*appsv1.Deployment, error) {
		if object != nil {
			tally.Note(time.Now(), object)
		}
		return object, nil
	})
	bench.Check(factory.Start(ctx, bench.Workers))
	bench.Answer(tally.Delays)
}

// watches has a factory for each namespace, since one can watch only one or all.
func watches(namespaces []string) {
	var caches []generic.CacheInterface[*appsv1.Deployment]
	var factories []controller.SharedControllerFactory
	for _, namespace := range namespaces {
		factories = append(factories, newFactory(namespace))
	}
	for _, factory := range factories {
		caches = append(caches, deployments(factory).Cache())
		bench.Check(factory.SharedCacheFactory().Start(ctx))
	}
	for _, factory := range factories {
		factory.SharedCacheFactory().WaitForCacheSync(ctx)
	}
	fmt.Println("ready")
	bench.Answer(func() string {
		held := 0
		for _, objects := range caches {
			held += len(bench.Must(objects.List("", labels.Everything())))
		}
		return fmt.Sprint(held)
	})
}
