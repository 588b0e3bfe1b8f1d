// The controller-runtime contender. It speaks protobuf for built-in kinds, and its caches drop managedFields.
package main

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/go-logr/logr"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"remuda/benches/internal/bench"
	"remuda/benches/internal/widget"
)

var ctx = context.Background()

func main() {
	switch args := os.Args[1:]; {
	case len(args) == 2 && args[0] == "cache" && args[1] == "deployments":
		hold(&appsv1.Deployment{}, &appsv1.DeploymentList{}, func(d *appsv1.Deployment) int {
			return bench.Images(&d.Spec.Template.Spec)
		})
	case len(args) == 2 && args[0] == "cache" && args[1] == "pods":
		hold(&corev1.Pod{}, &corev1.PodList{}, func(p *corev1.Pod) int { return bench.Images(&p.Spec) })
	case len(args) == 2 && args[0] == "cache" && args[1] == "widgets":
		hold(&widget.Widget{}, &widget.WidgetList{}, func(w *widget.Widget) int { return len(w.Spec.Image) })
	case len(args) == 3 && args[0] == "operator":
		operator(newManager(args[1]), bench.NewTally(args[2]))
	case len(args) == 3 && args[0] == "latency":
		latency(newManager(args[1]), bench.NewTally(args[2]))
	case len(args) == 3 && args[0] == "admission":
		admit(args[1], args[2])
	case len(args) == 2 && args[0] == "watches":
		watches(bench.Watched(args[1]))
	case len(args) == 2 && args[0] == "lead":
		lead(args[1])
	default:
		bench.Check(fmt.Errorf("unknown job %q", args))
	}
}

func cacheOptions() cache.Options {
	ctrl.SetLogger(logr.Discard())
	scheme := runtime.NewScheme()
	for _, add := range []func(*runtime.Scheme) error{appsv1.AddToScheme, corev1.AddToScheme, widget.AddToScheme} {
		bench.Check(add(scheme))
	}
	return cache.Options{Scheme: scheme, DefaultTransform: cache.TransformStripManagedFields()}
}

func newManager(namespace string) ctrl.Manager {
	options := cacheOptions()
	options.DefaultNamespaces = map[string]cache.Config{namespace: {}}
	return bench.Must(ctrl.NewManager(bench.Config(), ctrl.Options{
		Scheme:     options.Scheme,
		Cache:      options,
		Metrics:    metrics.Options{BindAddress: "0"},
		Controller: config.Controller{MaxConcurrentReconciles: bench.Workers},
	}))
}

// filled is a cache whose reads make no deep copy, like those of the other contenders.
func filled(kind client.Object, namespaces ...string) cache.Cache {
	options := cacheOptions()
	if len(namespaces) > 0 {
		options.DefaultNamespaces = map[string]cache.Config{}
	}
	for _, namespace := range namespaces {
		options.DefaultNamespaces[namespace] = cache.Config{}
	}
	options.DefaultUnsafeDisableDeepCopy = new(true)
	objects := bench.Must(cache.New(bench.Config(), options))
	bench.Must(objects.GetInformer(ctx, kind))
	go func() { bench.Check(objects.Start(ctx)) }()
	objects.WaitForCacheSync(ctx)
	return objects
}

func hold[T client.Object](kind T, list client.ObjectList, images func(T) int) {
	objects := filled(kind)
	fmt.Println("ready")
	bench.Answer(func() string {
		var digest bench.Digest
		bench.Check(objects.List(ctx, list))
		for _, object := range bench.Must(meta.ExtractList(list)) {
			digest.Add(object.(T), images(object.(T)))
		}
		return digest.String()
	})
}

// operator compares each child and the status with its cache, and writes only a difference.
func operator(manager ctrl.Manager, tally *bench.Tally) {
	api := manager.GetClient()
	converge := func(ctx context.Context, parent *widget.Widget) (ctrl.Result, error) {
		tally.Note(time.Now(), parent)
		for _, part := range widget.Parts {
			child := parent.Child(part)
			data := child.Data
			child.Data = nil
			if _, err := ctrl.CreateOrUpdate(ctx, api, child, func() error {
				child.Data = data
				return ctrl.SetControllerReference(parent, child, api.Scheme())
			}); err != nil {
				return ctrl.Result{}, err
			}
		}
		if parent.Status == parent.Converged() {
			return ctrl.Result{}, nil
		}
		parent.Status = parent.Converged()
		return ctrl.Result{}, api.Status().Update(ctx, parent)
	}
	bench.Check(ctrl.NewControllerManagedBy(manager).For(&widget.Widget{}).Owns(&corev1.ConfigMap{}).
		Complete(reconcile.AsReconciler(api, reconciler[*widget.Widget](converge))))
	serve(manager, tally)
}

type reconciler[T client.Object] func(context.Context, T) (ctrl.Result, error)

func (r reconciler[T]) Reconcile(ctx context.Context, object T) (ctrl.Result, error) {
	return r(ctx, object)
}

func latency(manager ctrl.Manager, tally *bench.Tally) {
	note := func(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
		start, object := time.Now(), &appsv1.Deployment{}
		err := manager.GetClient().Get(ctx, request.NamespacedName, object)
		if err == nil {
			tally.Note(start, object)
		}
		return ctrl.Result{}, err
	}
	bench.Check(ctrl.NewControllerManagedBy(manager).For(&appsv1.Deployment{}).Complete(reconcile.Func(note)))
	serve(manager, tally)
}

func watches(namespaces []string) {
	objects := filled(&appsv1.Deployment{}, namespaces...)
	fmt.Println("ready")
	bench.Answer(func() string {
		list := &appsv1.DeploymentList{}
		bench.Check(objects.List(ctx, list))
		return fmt.Sprint(len(list.Items))
	})
}

// lead fills its cache while it stands by, and releases the Lease when it ends. Neither is the default.
func lead(lease string) {
	options := cacheOptions()
	manager := bench.Must(ctrl.NewManager(bench.Config(), ctrl.Options{
		Scheme:                        options.Scheme,
		Cache:                         options,
		Metrics:                       metrics.Options{BindAddress: "0"},
		Controller:                    config.Controller{MaxConcurrentReconciles: bench.Workers, EnableWarmup: new(true)},
		LeaderElection:                true,
		LeaderElectionNamespace:       "default",
		LeaderElectionID:              lease,
		LeaderElectionReleaseOnCancel: true,
	}))
	note := func(context.Context, ctrl.Request) (ctrl.Result, error) {
		bench.Leading()
		return ctrl.Result{}, nil
	}
	bench.Check(ctrl.NewControllerManagedBy(manager).For(&appsv1.Deployment{}).Complete(reconcile.Func(note)))
	bench.Check(manager.Start(ctrl.SetupSignalHandler()))
}

func serve(manager ctrl.Manager, tally *bench.Tally) {
	go func() { bench.Check(manager.Start(ctx)) }()
	bench.Answer(tally.Delays)
}
