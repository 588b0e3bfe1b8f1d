//! Kills the operator before and after each of its calls and writes, for each way of recovering a create.

use std::{collections::BTreeSet, time::Duration};

use futures::{StreamExt, stream};
use remuda_external::{BOUND, SYNCED};
use remuda_generic::prelude::*;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{
    ADOPT, RECORD, Scene,
    cloud::{Cloud, Mishap, Offers},
    handler, is_synced,
    killer::{Killer, Point},
};
use crate::{
    controllers::{Running, builder},
    support::env,
    toys::Widget,
};

const CALL_TIMEOUT: Duration = Duration::from_millis(400);

/// The life of one object: it is created, edited and deleted.
struct Life {
    scene: Scene,
    random: fastrand::Rng,
    killer: Killer,
    factory: SharedControllerFactory,
    /// Where the restarted operator is killed again.
    second_kill: Option<Point>,
    kills: usize,
    is_deleted: bool,
    description: String,
}

impl Life {
    /// Returns the points that the first operator passed, and how often an operator was killed.
    async fn run(
        offers: Offers,
        kills: [Option<Point>; 2],
        mishap: Option<Mishap>,
        seed: u64,
    ) -> (Vec<Point>, usize) {
        let scene = Scene::new(offers).await;
        scene.cloud.state.lock().mishaps.extend(mishap);
        let description = format!("{offers:?}, killed at {kills:?}, with {mishap:?}, seed {seed}");
        let [first, second_kill] = kills;
        let killer = Killer::at(first);
        let (passed, factory) = (killer.passed.clone(), operator(&scene, &killer).await);
        let random = fastrand::Rng::with_seed(seed);
        let mut life =
            Self { scene, random, killer, factory, second_kill, kills: 0, is_deleted: false, description };

        life.scene.add("db", 1).await;
        life.converge().await;
        if !life.is_deleted {
            life.scene.edit("db", json!({"spec": {"size": 2}})).await;
            life.converge().await;
        }
        if !std::mem::replace(&mut life.is_deleted, true) {
            life.scene.delete("db").await;
            life.converge().await;
        }
        life.factory.abort();
        (passed.lock().clone(), life.kills)
    }

    /// Waits until the object is synced or gone, and then checks the provider.
    async fn converge(&mut self) {
        let deadline = Instant::now() + Duration::from_secs(90);
        let widget = loop {
            if self.killer.killed.is_cancelled() {
                self.restart().await;
            }
            match self.scene.get("db").await {
                None => break None,
                Some(widget) if !self.is_deleted && is_synced(&widget) => break Some(widget),
                Some(widget) => {
                    assert!(Instant::now() < deadline, "{}: stuck at {widget:#?}", self.description);
                    self.follow_advice(&widget).await;
                }
            }
            sleep(Duration::from_millis(50)).await;
        };
        let Self { scene, description, .. } = self;
        let living = scene.cloud.living();
        assert!(scene.cloud.made() <= 1, "{description}: {:#?}", scene.cloud.state.lock().instances);
        assert_eq!(living.len(), usize::from(widget.is_some()), "{description}");
        if let Some(widget) = widget {
            assert_eq!(living[0].size, widget.spec.size, "{description}");
            assert_eq!(
                BOUND.get_message(&widget.status),
                Some(&*scene.cloud.id_of(&living[0])),
                "{description}"
            );
            assert_eq!(
                scene.detail("db", "password").await.as_ref(),
                Some(&living[0].password),
                "{description}"
            );
        }
    }

    /// While no operator runs, the user may edit or delete the object.
    async fn restart(&mut self) {
        self.factory.abort();
        self.kills += 1;
        match self.random.u8(..4) {
            0 if !self.is_deleted => self.scene.edit("db", json!({"spec": {"size": 2 + self.kills}})).await,
            1 if !std::mem::replace(&mut self.is_deleted, true) => self.scene.delete("db").await,
            _ => {}
        }
        self.killer = Killer::at(self.second_kill.take());
        self.factory = operator(&self.scene, &self.killer).await;
    }

    /// Does what the condition tells a person to do.
    async fn follow_advice(&self, widget: &Widget) {
        if SYNCED.get_reason(&widget.status) != Some("CreateUnknown") {
            return;
        }
        let Scene { cloud, widgets, .. } = &self.scene;
        assert_eq!(cloud.offers, Offers::Nothing, "{}: a person was asked", self.description);
        // The advice is to wait until the create can no longer be under way. The update fails if the object changes.
        sleep(CALL_TIMEOUT).await;
        let mut answered = widget.clone();
        match cloud.living().first() {
            Some(instance) => answered.annotations_mut().insert(ADOPT.into(), instance.id.clone()),
            None => answered.annotations_mut().insert(RECORD.into(), "none".into()),
        };
        drop(widgets.update(&answered).await);
    }
}

async fn operator(scene: &Scene, killer: &Killer) -> SharedControllerFactory {
    let factory = builder(&scene.namespace).build(killer.client(env().await.client().unwrap()));
    let cloud = Cloud { killer: killer.clone(), ..scene.cloud.clone() };
    handler(&cloud).call_timeout(CALL_TIMEOUT).poll(Duration::from_secs(1)).register(&factory).unwrap();
    Running::spawn(&factory);
    factory
}

async fn survives_every_kill(offers: Offers) {
    let seed = std::env::var("EXTERNAL_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    let mishaps = [None, Some(Mishap::CreatesWithoutAnswering), Some(Mishap::FailsWithoutAnswering)];
    let mut points = Vec::new();
    for mishap in mishaps {
        points.push(BTreeSet::from_iter(Life::run(offers, [None, None], mishap, seed).await.0));
    }
    for step in [
        "create",
        "update",
        "delete",
        "observe",
        "PATCH widgets",
        "PUT widgets",
        "PUT status",
        "POST secrets",
    ] {
        assert!(points[0].contains(&(format!("after {step}"), 0)), "{step} is not among {:?}", points[0]);
    }
    // Each point is tried once, with one of the mishaps that reach it.
    let all = Vec::from_iter(BTreeSet::from_iter(points.iter().flatten().cloned()));
    let mut lives = Vec::new();
    for point in &all {
        let reaching =
            Vec::from_iter(mishaps.into_iter().zip(&points).filter(|(_, reached)| reached.contains(point)));
        let second = random.bool().then(|| (random.choice(&all).unwrap().0.clone(), 0));
        lives.push(([Some(point.clone()), second], random.choice(reaching).unwrap().0, random.u64(..)));
    }
    let lives = lives.into_iter().map(|(kills, mishap, seed)| async move {
        let point = kills[0].clone().unwrap();
        let kills = Life::run(offers, kills, mishap, seed).await.1;
        // How often the operator polls and writes the status depends on timing. Every other first step must be reached.
        assert!(kills > 0 || point.1 > 0, "{offers:?} never reached {point:?}");
        kills
    });
    let kills: Vec<_> = stream::iter(lives).buffer_unordered(8).collect().await;
    println!("{offers:?}: {} points, {} kills", all.len(), kills.iter().sum::<usize>());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_name_gives_exactly_one_resource() {
    survives_every_kill(Offers::UniqueNames).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_gives_exactly_one_resource() {
    survives_every_kill(Offers::Tokens).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tag_gives_exactly_one_resource() {
    survives_every_kill(Offers::Tags).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_person_who_follows_the_advice_gets_exactly_one_resource() {
    survives_every_kill(Offers::Nothing).await;
}
