// Package widget is the Go form of the custom resource in src/widget.rs.
package widget

import (
	"maps"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Kind is the group, version and kind of a Widget.
var Kind = schema.GroupVersionKind{Group: "bench.example.com", Version: "v1", Kind: "Widget"}

// Parts are the suffixes of the children's names.
var Parts = []string{"config", "routes", "limits"}

type Widget struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`
	Spec              Spec   `json:"spec"`
	Status            Status `json:"status,omitzero"`
}

type Spec struct {
	Image    string            `json:"image"`
	Replicas int               `json:"replicas"`
	Settings map[string]string `json:"settings"`
	Routes   []Route           `json:"routes"`
}

type Route struct {
	Host string `json:"host"`
	Path string `json:"path"`
	Port int    `json:"port"`
}

type Status struct {
	ObservedGeneration int64  `json:"observedGeneration"`
	Children           int    `json:"children"`
	Phase              string `json:"phase"`
}

type WidgetList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`
	Items           []Widget `json:"items"`
}

// AddToScheme registers both types.
func AddToScheme(scheme *runtime.Scheme) error {
	scheme.AddKnownTypes(Kind.GroupVersion(), &Widget{}, &WidgetList{})
	metav1.AddToGroupVersion(scheme, Kind.GroupVersion())
	return nil
}

func (w *Widget) DeepCopy() *Widget {
	out := *w
	w.ObjectMeta.DeepCopyInto(&out.ObjectMeta)
	out.Spec.Settings = maps.Clone(w.Spec.Settings)
	out.Spec.Routes = slices.Clone(w.Spec.Routes)
	return &out
}

func (w *Widget) DeepCopyObject() runtime.Object { return w.DeepCopy() }

func (l *WidgetList) DeepCopyObject() runtime.Object {
	out := &WidgetList{TypeMeta: l.TypeMeta, ListMeta: *l.ListMeta.DeepCopy(), Items: make([]Widget, len(l.Items))}
	for i := range l.Items {
		out.Items[i] = *l.Items[i].DeepCopy()
	}
	return out
}

// Child is the ConfigMap that the Widget wants for one of the Parts.
func (w *Widget) Child(part string) *corev1.ConfigMap {
	return &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: w.Namespace, Name: w.Name + "-" + part},
		Data:       map[string]string{"part": part, "image": w.Spec.Image, "replicas": strconv.Itoa(w.Spec.Replicas)},
	}
}

// Converged is the status of a Widget that has its children.
func (w *Widget) Converged() Status {
	return Status{ObservedGeneration: w.Generation, Children: len(Parts), Phase: "Ready"}
}
