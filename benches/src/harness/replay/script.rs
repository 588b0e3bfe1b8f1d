//! The states that a replay goes through, made by editing recorded text so that it keeps the server's form.

use anyhow::{Context, Result};
use bytes::Bytes;
use fastrand::Rng;

pub struct State {
    pub objects: Vec<String>,
    pub version: u64,
    /// The last events, one for each version. A watch from before them has expired.
    events: Vec<Bytes>,
}

impl State {
    /// The recorded objects, this many times over. Each copy has its own names, labels, UIDs and checksums.
    pub fn copies(recorded: &[String], copies: usize) -> Result<Self> {
        let mut state = Self { objects: Vec::new(), version: 1_000_000, events: Vec::new() };
        let mut random = Rng::with_seed(0);
        for object in recorded {
            let name = &object[value(object, "name")?];
            for copy in 0..copies {
                let mut object = object.replace(name, &format!("{name}-{copy}"));
                object = object.replace("\"suite-", &format!("\"suite-{copy}-"));
                set(&mut object, "uid", &[8, 4, 4, 4, 12].map(|digits| hex(&mut random, digits)).join("-"))?;
                set(&mut object, "checksum/config", &hex(&mut random, 64))?;
                state.version += 1;
                set(&mut object, "resourceVersion", &state.version.to_string())?;
                state.objects.push(object);
            }
        }
        Ok(state)
    }

    /// Every object has been updated five times, each round in an order of its own.
    pub fn updated(&self) -> Result<Self> {
        let (mut next, mut random) = (self.successor(), Rng::with_seed(self.version));
        let mut order: Vec<_> = (0..self.objects.len()).collect();
        for round in 0..5 {
            random.shuffle(&mut order);
            for &index in &order {
                let fields = &next.update(index, round, &mut random)?[1..];
                let event = format!(
                    r#"{{"type":"MODIFIED","object":{{"kind":"Deployment","apiVersion":"apps/v1",{fields}}}"#
                );
                next.events.push((event + "\n").into());
            }
        }
        Ok(next)
    }

    /// One object in `every` has changed, and the watch has missed that.
    pub fn expired(&self, every: usize) -> Result<Self> {
        let (mut next, mut random) = (self.successor(), Rng::with_seed(self.version));
        for index in (0..self.objects.len()).step_by(every) {
            next.update(index, 0, &mut random)?;
        }
        Ok(next)
    }

    pub fn event_after(&self, version: u64) -> Option<Bytes> {
        let behind = usize::try_from(self.version - version).ok()?;
        self.events.get(self.events.len().checked_sub(behind)?).cloned()
    }

    fn successor(&self) -> Self {
        Self { objects: self.objects.clone(), version: self.version, events: Vec::new() }
    }

    /// The rounds are a new image, a new status, a restart, a new setting and a new annotation.
    fn update(&mut self, index: usize, round: usize, random: &mut Rng) -> Result<&str> {
        let object = &mut self.objects[index];
        let time = format!(
            "2026-02-{:02}T{}:{}:{}Z",
            round + 1,
            random.u8(10..24),
            random.u8(10..60),
            random.u8(10..60)
        );
        match round {
            0 => {
                let end = value(object, "image")?.end;
                object.insert_str(end, &format!("-{}", hex(random, 7)));
            }
            1 => set(object, "lastUpdateTime", &time)?,
            2 => {
                set(object, "checksum/config", &hex(random, 64))?;
                insert(
                    object,
                    r#""checksum/config":"#,
                    &format!(r#""kubectl.kubernetes.io/restartedAt":"{time}","#),
                )?;
            }
            3 => {
                let start = object.find(r#""env":["#).context("no env")? + r#""env":["#.len();
                let digits = random.usize(4..48);
                object
                    .insert_str(start, &format!(r#"{{"name":"FLAGS","value":"{}"}},"#, hex(random, digits)));
            }
            _ => {
                let commit = format!(r#""example.com/commit":"{}","#, hex(random, 40));
                insert(object, r#""meta.helm.sh/release-name":"#, &commit)?;
            }
        }
        self.version += 1;
        set(object, "time", &time)?;
        set(object, "resourceVersion", &self.version.to_string())?;
        Ok(object)
    }
}

fn hex(random: &mut Rng, digits: usize) -> String {
    (0..digits).map(|_| random.digit(16)).collect()
}

/// Where the first string under `key` is.
fn value(object: &str, key: &str) -> Result<std::ops::Range<usize>> {
    let opening = format!("\"{key}\":\"");
    let start =
        object.find(&opening).with_context(|| format!("a recorded object has no {key}"))? + opening.len();
    Ok(start..start + object[start..].find('"').context("a string has no end")?)
}

fn set(object: &mut String, key: &str, text: &str) -> Result<()> {
    object.replace_range(value(object, key)?, text);
    Ok(())
}

fn insert(object: &mut String, before: &str, text: &str) -> Result<()> {
    object
        .insert_str(object.find(before).with_context(|| format!("a recorded object has no {before}"))?, text);
    Ok(())
}
