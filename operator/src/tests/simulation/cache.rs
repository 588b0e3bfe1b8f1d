//! A replica's cache: the real reflector and catch-up machines. This file plays the parts of the informer and the store.

use std::{collections::VecDeque, time::Duration};

use remuda_generic::{
    __private::{
        CacheProgress, CatchUp, CatchUpAction, CatchUpAnswer, Handover, Reflector, ReflectorEffect,
        ReflectorEvent, ReflectorRequest, ReflectorStep, RequiredVersions,
    },
    ClientError, Timeouts,
};
use remuda_rest::{__private::EventType, ErrorKind};

use super::{
    network::{Call, Input, Message, Network, ReplicaId},
    server::{CacheCall, Objects},
};

/// Names the one watch of the simulation in a handover.
const WATCH_ID: u64 = 1;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub enum CacheInput {
    Reflector(ReflectorEvent<'static>),
    Listed(u64, Objects),
    /// An event of the watch with this number.
    Watch(u32, WatchEvent),
    /// An answer for the catch-up with this number, or its timer.
    CatchUp(u32, Option<CatchUpAnswer>),
}

pub enum WatchEvent {
    /// With the key that changed, unless it is a bookmark.
    Received(EventType, u64, Option<usize>),
    Ended(Option<ClientError>),
}

#[derive(Default)]
pub struct Cache {
    id: ReplicaId,
    reflector: Reflector,
    pub has_started: bool,
    pub objects: Objects,
    reached: Option<u64>,
    required: RequiredVersions,
    /// The last list, until it is committed.
    listed: (u64, Objects),
    /// The numbers of the present watch and the present catch-up.
    watch: u32,
    catch_ups: u32,
    /// How many catch-ups had begun when the last list began, and when the committed list did.
    listing_after: u32,
    committed_after: u32,
    unread: VecDeque<WatchEvent>,
    is_reading: bool,
    catch_up: Option<CatchUp>,
}

impl Cache {
    pub fn new(id: ReplicaId, network: &mut Network) -> Self {
        let delay = network.millis(0..1000);
        network.deliver(delay, id, Input::Cache(CacheInput::Reflector(ReflectorEvent::Woke)));
        Self {
            id,
            reflector: Reflector::new(Timeouts::default(), false, network.random.u64(..)),
            ..Self::default()
        }
    }

    pub fn is_filled(&self) -> bool {
        self.reached.is_some()
    }

    pub fn note_own_write(&mut self, version: u64) {
        self.required.changed = self.required.changed.max(version);
    }

    pub fn handover(&self) -> Handover {
        Handover::of(self.reached.map(|_| (WATCH_ID, self.required)))
    }

    pub fn catch_up(&mut self, handover: &Handover, network: &mut Network) {
        self.catch_ups += 1;
        self.catch_up = Some(CatchUp::new(handover, WATCH_ID, Timeouts::default().request / 2));
        network.deliver(Duration::ZERO, self.id, Input::Cache(CacheInput::CatchUp(self.catch_ups, None)));
    }

    /// Whether a catch-up has ended since the last call.
    pub fn take_caught_up(&mut self) -> bool {
        self.catch_up.take_if(|catch_up| catch_up.is_done()).is_some()
    }

    pub fn receive(&mut self, input: CacheInput, network: &mut Network) {
        self.has_started |= matches!(input, CacheInput::Reflector(_));
        let mut answer = None;
        match input {
            CacheInput::Reflector(event) => self.tell_reflector(event, network),
            CacheInput::Listed(version, objects) => {
                self.listed = (version, objects);
                let count = objects.iter().flatten().count() as i64;
                self.tell_reflector(ReflectorEvent::Listed { version: version.to_string(), count }, network);
            }
            CacheInput::Watch(watch, event) => self.unread.extend((watch == self.watch).then_some(event)),
            CacheInput::CatchUp(number, given) => answer = given.filter(|_| number == self.catch_ups),
        }
        while let Some(event) = self.unread.pop_front_if(|_| self.is_reading) {
            self.read(event, network);
        }
        self.step_catch_up(answer, network);
    }

    fn read(&mut self, event: WatchEvent, network: &mut Network) {
        match event {
            WatchEvent::Received(kind, version, key) => {
                self.reached = Some(version);
                if let Some(key) = key {
                    self.objects[key] = (kind != EventType::Deleted).then_some(version);
                    self.required.changed = self.required.changed.max(version);
                }
                self.tell_reflector(ReflectorEvent::Received(kind, &version.to_string()), network);
            }
            WatchEvent::Ended(error) => {
                self.tell_reflector(ReflectorEvent::WatchEnded { error, is_pinged: true }, network)
            }
        }
    }

    fn tell_reflector(&mut self, event: ReflectorEvent<'_>, network: &mut Network) {
        let Some(ReflectorStep { effects, request }) = self.reflector.handle(event, network.instant().into())
        else {
            return;
        };
        network.trace(Some(self.id), || {
            format!("has its cache at {:?}, and the reflector asks: {request:?}", self.reached)
        });
        if effects.iter().any(|effect| matches!(effect, ReflectorEffect::CommitList(_))) {
            (self.required.listed, self.objects) = self.listed;
            (self.reached, self.committed_after) = (Some(self.listed.0), self.listing_after);
        }
        self.is_reading = matches!(request, ReflectorRequest::ReadWatch { .. });
        if matches!(
            request,
            ReflectorRequest::List | ReflectorRequest::OpenWatch { .. } | ReflectorRequest::Sleep(_)
        ) {
            self.watch += 1;
            self.unread.clear();
        }
        let call = match request {
            ReflectorRequest::List => {
                self.listing_after = self.catch_ups;
                CacheCall::List
            }
            ReflectorRequest::CheckForRestore { .. } => CacheCall::CheckForRestore,
            ReflectorRequest::OpenWatch { version, lifetime, .. } => {
                CacheCall::OpenWatch { watch: self.watch, after: version.parse().unwrap(), lifetime }
            }
            ReflectorRequest::ReadWatch { .. } => return,
            ReflectorRequest::SkipTo(version) => {
                self.reached = Some(version);
                return self.tell_reflector(ReflectorEvent::Skipped(true), network);
            }
            ReflectorRequest::Sleep(pause) => {
                return network.deliver(
                    pause,
                    self.id,
                    Input::Cache(CacheInput::Reflector(ReflectorEvent::Woke)),
                );
            }
        };
        let error = ClientError::new("reach the server", ErrorKind::TimedOut(REQUEST_TIMEOUT));
        self.call(call, CacheInput::Reflector(ReflectorEvent::Failed(error)), network);
    }

    fn step_catch_up(&mut self, answer: Option<CatchUpAnswer>, network: &mut Network) {
        let (number, now) = (self.catch_ups, network.instant().into());
        let has_listed = self.is_filled();
        let has_fresh_list = has_listed && self.committed_after == number;
        let progress =
            CacheProgress { reached: self.reached, has_listed, has_fresh_list, answers_no_read: false };
        let Some(catch_up) = &mut self.catch_up else { return };
        let deadline_before = catch_up.deadline();
        let action = catch_up.step(answer, progress, now);
        if let Some(deadline) = catch_up.deadline().filter(|deadline| Some(*deadline) != deadline_before) {
            network.deliver(deadline - now, self.id, Input::Cache(CacheInput::CatchUp(number, None)));
        }
        let Some(action) = action else { return };
        network.trace(Some(self.id), || {
            format!("has its cache at {:?}, and the catch-up asks: {action:?}", self.reached)
        });
        let failure = |answer| CacheInput::CatchUp(number, Some(answer));
        match action {
            CatchUpAction::ReadVersion => {
                self.call(CacheCall::ReadVersion(number), failure(CatchUpAnswer::Version(None)), network)
            }
            CatchUpAction::TakeSnapshot => {
                self.call(CacheCall::Snapshot(number), failure(CatchUpAnswer::Snapshot(None)), network)
            }
            CatchUpAction::RaiseTarget(version, snapshot) => {
                self.required.listed = self.required.listed.max(snapshot.map_or(0, |_| version));
                self.receive(CacheInput::Reflector(ReflectorEvent::TargetRaised(version, snapshot)), network);
            }
            CatchUpAction::RequestList => {
                self.receive(CacheInput::Reflector(ReflectorEvent::RelistRequested), network)
            }
        }
    }

    /// Sends a request. If the network loses it, the cache gets `failure` after the timeout.
    fn call(&self, call: CacheCall, failure: CacheInput, network: &mut Network) {
        if network.loses() {
            return network.deliver(REQUEST_TIMEOUT, self.id, Input::Cache(failure));
        }
        let (outward, back) = network.latency(false);
        network.send(outward, Message::ToServer(self.id, Call::Cache(call, back)));
    }
}
