package main

import (
	"context"
	"fmt"
	"strconv"

	appsv1 "k8s.io/api/apps/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/validation/field"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"remuda/benches/internal/bench"
	"remuda/benches/internal/widget"
)

const mostReplicas = 7

// admit serves the rules of src/contenders/admission.rs.
func admit(folder, port string) {
	server := webhook.Options{Host: "127.0.0.1", Port: bench.Must(strconv.Atoi(port)), CertDir: folder}
	manager := bench.Must(ctrl.NewManager(bench.Config(), ctrl.Options{
		Scheme:        cacheOptions().Scheme,
		Metrics:       metrics.Options{BindAddress: "0"},
		WebhookServer: webhook.NewServer(server),
	}))
	rules[*widget.Widget]{
		defaults: func(w *widget.Widget) {
			if _, found := w.Spec.Settings["LOG_LEVEL"]; !found {
				w.Spec.Settings["LOG_LEVEL"] = "info"
			}
		},
		replicas: func(w *widget.Widget) int { return w.Spec.Replicas },
	}.register(manager, &widget.Widget{})
	rules[*appsv1.Deployment]{
		defaults: func(d *appsv1.Deployment) {
			if d.Spec.MinReadySeconds == 0 {
				d.Spec.MinReadySeconds = 10
			}
		},
		replicas: func(d *appsv1.Deployment) int { return int(*d.Spec.Replicas) },
	}.register(manager, &appsv1.Deployment{})
	go func() { bench.Check(manager.Start(ctx)) }()
	bench.Answer(func() string { return "" })
}

// rules is the typed defaulter and validator of one kind.
type rules[T client.Object] struct {
	defaults func(T)
	replicas func(T) int
}

func (r rules[T]) register(manager ctrl.Manager, kind T) {
	bench.Check(ctrl.NewWebhookManagedBy(manager, kind).WithDefaulter(r).WithValidator(r).Complete())
}

func (r rules[T]) Default(_ context.Context, object T) error {
	r.defaults(object)
	return nil
}

func (r rules[T]) ValidateCreate(_ context.Context, object T) (admission.Warnings, error) {
	replicas := r.replicas(object)
	if replicas <= mostReplicas {
		return nil, nil
	}
	cause := field.Invalid(field.NewPath("spec", "replicas"), replicas, fmt.Sprint("must be at most ", mostReplicas))
	kind := object.GetObjectKind().GroupVersionKind().GroupKind()
	return nil, apierrors.NewInvalid(kind, object.GetName(), field.ErrorList{cause})
}

func (r rules[T]) ValidateUpdate(ctx context.Context, old, object T) (admission.Warnings, error) {
	warnings, err := r.ValidateCreate(ctx, object)
	if r.replicas(object) < r.replicas(old) {
		warnings = append(warnings, "it scales down")
	}
	return warnings, err
}

func (r rules[T]) ValidateDelete(context.Context, T) (admission.Warnings, error) {
	return nil, nil
}
