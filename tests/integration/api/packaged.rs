//! A program that was built from the packages, outside the checkout.

use remuda_apps_v1::{Deployment, prelude::*};
use remuda_testenv::TestEnv;

use super::factory_on;
use crate::{controllers::deployment, program::Program};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the program that .ci/packages builds, in PACKAGED_PROGRAM"]
async fn the_first_program_runs_from_the_packages() {
    let path = std::env::var_os("PACKAGED_PROGRAM").expect("PACKAGED_PROGRAM is not set");
    let env = TestEnv::start().await.unwrap();
    let deployments = factory_on(&env).controller::<Deployment>();
    let mut program = Program::start_at(path.as_ref(), env.kubeconfig(), &[]);
    deployments.create(&deployment("default", "web")).await.unwrap();
    program.stdout.has("default/web exists=true").await;
    deployments.delete("default", "web", &DeleteParams::default()).await.unwrap();
    program.stdout.has("default/web exists=false").await;
    program.signal("TERM").await;
    assert_eq!(program.exit().await.code(), Some(0), "{:?}", program.stderr);
}
