// The wrangler side of the swap check: an operator that gives the Deployment "parent" the children in set.json.
package main

import (
	"context"
	_ "embed"
	"encoding/json"
	"fmt"
	"os"

	"github.com/rancher/wrangler/v3/pkg/apply"
	"github.com/rancher/wrangler/v3/pkg/generated/controllers/apps"
	appscontrollers "github.com/rancher/wrangler/v3/pkg/generated/controllers/apps/v1"
	"github.com/rancher/wrangler/v3/pkg/generated/controllers/batch"
	"github.com/rancher/wrangler/v3/pkg/generated/controllers/core"
	"github.com/rancher/wrangler/v3/pkg/generic"
	"github.com/rancher/wrangler/v3/pkg/leader"
	"github.com/rancher/wrangler/v3/pkg/signals"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"

	"remuda/benches/internal/bench"
)

//go:embed set.json
var setJSON []byte

func children(parent *appsv1.Deployment, status appsv1.DeploymentStatus) ([]runtime.Object, appsv1.DeploymentStatus, error) {
	if parent.Name != "parent" {
		return nil, status, nil
	}
	var set struct {
		Job        batchv1.Job
		Secret     corev1.Secret
		Deployment appsv1.Deployment
		Service    corev1.Service
	}
	bench.Check(json.Unmarshal(setJSON, &set))
	turn := corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: "turn"},
		Data:       map[string]string{"wrangler": parent.Annotations[bench.Stamp]},
	}
	objects := []runtime.Object{&set.Job, &set.Secret, &set.Deployment, &set.Service, &turn}
	for _, object := range objects {
		object.(metav1.Object).SetNamespace(parent.Namespace)
	}
	return objects, status, nil
}

func main() {
	if len(os.Args) != 2 {
		bench.Check(fmt.Errorf("give a namespace"))
	}
	config, namespace := bench.Config(), os.Args[1]
	appsFactory := bench.Must(apps.NewFactoryFromConfigWithNamespace(config, namespace))
	shared := &generic.FactoryOptions{SharedControllerFactory: appsFactory.ControllerFactory()}
	deployments := appsFactory.Apps().V1().Deployment()
	jobs := bench.Must(batch.NewFactoryFromConfigWithOptions(config, shared)).Batch().V1().Job()
	kinds := bench.Must(core.NewFactoryFromConfigWithOptions(config, shared)).Core().V1()
	sets := bench.Must(apply.NewForConfig(config)).
		WithCacheTypes(deployments, jobs, kinds.Secret(), kinds.Service(), kinds.ConfigMap())

	ctx := signals.SetupSignalContext()
	appscontrollers.RegisterDeploymentGeneratingHandler(ctx, deployments, sets, "", "swap", children, nil)
	leader.RunOrDie(ctx, namespace, "swap", bench.Must(kubernetes.NewForConfig(config)), func(ctx context.Context) {
		bench.Check(appsFactory.Start(ctx, bench.Workers))
	})
}
