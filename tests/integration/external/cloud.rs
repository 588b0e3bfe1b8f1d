//! A provider that is as awkward as real ones: its create is slow, makes a new resource each time, and chooses the id. Its
//! reads lag, and its deletes take a while.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::Mutex;
use remuda_external::{
    CreateError, Created, Details, External, Id, Observed, Policy, Recovery, Token, async_trait, throttled,
};
use remuda_generic::prelude::*;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::killer::Killer;
use crate::toys::Widget;

pub const CREATE_TAKES: Duration = Duration::from_millis(60);
pub const READ_LAG: Duration = Duration::from_millis(150);
/// The provider refuses this size.
pub const INVALID: u8 = 13;

/// What the provider offers for recovering a create.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Offers {
    UniqueNames,
    Tokens,
    Tags,
    Nothing,
}

/// What goes wrong in one create.
#[derive(Debug, Clone, Copy)]
pub enum Mishap {
    CreatesWithoutAnswering,
    FailsWithoutAnswering,
}

#[derive(Debug, Clone)]
pub struct Instance {
    pub id: String,
    pub name: String,
    pub token: String,
    pub size: u8,
    pub first_size: u8,
    pub password: String,
    pub shows_at: Instant,
    pub goes_at: Option<Instant>,
}

#[derive(Default)]
pub struct State {
    /// Every instance that was ever created.
    pub instances: Vec<Instance>,
    /// Each call, as its method and the object's name, with its time.
    pub calls: Vec<(String, Instant)>,
    pub mishaps: VecDeque<Mishap>,
    /// The next read is answered with "too many requests", and this delay.
    pub throttle: Option<Duration>,
    /// The same for the next update.
    pub throttles_update: Option<Duration>,
    /// Updates fail with an error that quotes the request.
    pub refuses_updates: bool,
    pub ignores_deletes: bool,
    pub is_starting: bool,
    pub token_lifetime: Option<Duration>,
}

#[derive(Clone)]
pub struct Cloud {
    pub offers: Offers,
    pub state: Arc<Mutex<State>>,
    /// While this is true, a create does not answer.
    pub holds_creates: watch::Sender<bool>,
    pub killer: Killer,
}

impl Cloud {
    pub fn new(offers: Offers) -> Self {
        Self {
            offers,
            state: Arc::default(),
            holds_creates: watch::Sender::new(false),
            killer: Killer::default(),
        }
    }

    pub fn living(&self) -> Vec<Instance> {
        let instances = self.state.lock().instances.clone();
        instances.into_iter().filter(|it| it.goes_at.is_none_or(|at| at > Instant::now())).collect()
    }

    /// How many instances were ever created.
    pub fn made(&self) -> usize {
        self.state.lock().instances.len()
    }

    pub fn count(&self, call: &str) -> usize {
        self.state.lock().calls.iter().filter(|(made, _)| made.starts_with(call)).count()
    }

    /// What the operator knows an instance by.
    pub fn id_of(&self, instance: &Instance) -> String {
        if self.offers == Offers::UniqueNames { instance.name.clone() } else { instance.id.clone() }
    }

    /// Adds an instance that shows after `delay`, and returns what the operator knows it by.
    pub fn add(&self, name: &str, token: &str, size: u8, password: &str, delay: Duration) -> String {
        let instances = &mut self.state.lock().instances;
        let (name, token, password) = (name.into(), token.into(), password.into());
        let (id, shows_at) = (format!("i-{}", instances.len() + 1), Instant::now() + delay);
        let instance =
            Instance { id, name, token, size, first_size: size, password, shows_at, goes_at: None };
        instances.push(instance.clone());
        self.id_of(&instance)
    }

    fn shown(&self) -> impl Iterator<Item = Instance> {
        self.living().into_iter().filter(|it| it.shows_at <= Instant::now())
    }

    fn edit(&self, found: &Instance, edit: impl FnOnce(&mut Instance)) {
        edit(self.state.lock().instances.iter_mut().find(|it| it.id == found.id).unwrap());
    }

    async fn call<T>(&self, method: &str, widget: &Widget, work: impl Future<Output = T>) -> T {
        let noted = async {
            self.state.lock().calls.push((format!("{method} {}", widget.name_any()), Instant::now()));
            work.await
        };
        self.killer.around(method, noted).await
    }

    fn accept(&self, widget: &Widget, token: &Token, password: &str) -> Result<Created, CreateError> {
        let refuse = |why: &str| Err(CreateError::Refused(HandlerError::terminal(why)));
        let (name, size) = (name_of(widget), widget.spec.size);
        let known = self.state.lock().instances.iter().find(|it| it.token == **token).cloned();
        match (self.offers, known) {
            (Offers::Tokens, Some(known)) if known.first_size == size => return Ok(Created::new(known.id)),
            (Offers::Tokens, Some(_)) => return refuse("the token was used with other parameters"),
            (Offers::UniqueNames, _) if self.living().iter().any(|it| it.name == name) => {
                return refuse("the name is taken");
            }
            _ if size == INVALID => return refuse("the size is invalid"),
            _ => {}
        }
        let mishap = self.state.lock().mishaps.pop_front();
        let add = || self.add(&name, token, size, password, CREATE_TAKES + READ_LAG);
        match mishap {
            None => Ok(Created::new(add()).with_detail("key", "given-only-once")),
            Some(Mishap::CreatesWithoutAnswering) => {
                Err(add()).map_err(|_| "the connection was reset".into())
            }
            Some(Mishap::FailsWithoutAnswering) => Err("the connection was reset".into()),
        }
    }
}

/// The first part of a Widget's spec names its instance, if it has one.
fn name_of(widget: &Widget) -> String {
    widget.spec.parts.first().map_or_else(|| widget.name_any(), |part| part.name.clone())
}

#[async_trait]
impl External for Cloud {
    type Object = Widget;
    type Resource = Instance;

    fn recovery(&self, widget: &Widget) -> Recovery {
        match self.offers {
            Offers::UniqueNames => Recovery::Name(name_of(widget).into()),
            Offers::Tokens => {
                Recovery::Token { valid_for: self.state.lock().token_lifetime.unwrap_or(Duration::MAX) }
            }
            Offers::Tags => Recovery::Tag,
            Offers::Nothing => Recovery::Manual,
        }
    }

    fn policy(&self, widget: &Widget) -> Policy {
        match widget.labels().get("policy").map(String::as_str) {
            Some("retain") => Policy::Retain,
            Some("observe") => Policy::Observe,
            _ => Policy::Delete,
        }
    }

    async fn observe(
        &self,
        widget: &Widget,
        id: &Id,
        _: &Details,
    ) -> Result<Option<Observed<Instance>>, HandlerError> {
        let work = async {
            if let Some(delay) = self.state.lock().throttle.take() {
                return Err(throttled(delay));
            }
            let Some(instance) = self.shown().find(|it| self.id_of(it) == **id) else { return Ok(None) };
            let (host, is_up_to_date) =
                (format!("{}.example.com", instance.id), instance.size == widget.spec.size);
            let found = Observed::new(instance, is_up_to_date).with_detail("host", host);
            Ok(Some(if self.state.lock().is_starting { found.in_progress("it is starting") } else { found }))
        };
        self.call("observe", widget, work).await
    }

    async fn create(&self, widget: &Widget, token: &Token, secret: &Details) -> Result<Created, CreateError> {
        let work = async {
            let result = self.accept(widget, token, secret.password()?);
            sleep(CREATE_TAKES).await;
            self.holds_creates.subscribe().wait_for(|holds| !holds).await.map(drop)?;
            result
        };
        self.call("create", widget, work).await
    }

    async fn update(&self, widget: &Widget, found: &Instance, secret: &Details) -> Result<(), HandlerError> {
        let work = async {
            let password = secret.password()?;
            if let Some(delay) = self.state.lock().throttles_update.take() {
                return Err(throttled(delay));
            }
            if self.state.lock().refuses_updates {
                return Err(format!("bad request: password={password}").into());
            }
            self.edit(found, |it| (it.size, it.password) = (widget.spec.size, password.into()));
            Ok(())
        };
        self.call("update", widget, work).await
    }

    async fn delete(&self, widget: &Widget, found: &Instance) -> Result<(), HandlerError> {
        let work = async {
            if !self.state.lock().ignores_deletes {
                self.edit(found, |it| _ = it.goes_at.get_or_insert(Instant::now() + READ_LAG));
            }
            Ok(())
        };
        self.call("delete", widget, work).await
    }

    async fn find(&self, widget: &Widget, token: &Token) -> Result<Vec<Id>, HandlerError> {
        let work =
            async { Ok(self.shown().filter(|it| it.token == **token).map(|it| it.id.into()).collect()) };
        self.call("find", widget, work).await
    }
}
