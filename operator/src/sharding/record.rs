//! What a member's Lease says. Every later release must read it.
//!
//! | Annotation | Holds |
//! |---|---|
//! | `remuda/buckets` | The number of buckets, a colon, and the bitmap of those that it names, deflated and in base64. |
//! | `remuda/leader` | `true` if it names the lead. |
//! | `remuda/leaving` | `true` if it wants no share. |
//! | `remuda/handover` | What the takers of the buckets that it gave up lately must catch up with. |
//!
//! A Lease has *ended* when it has neither a holder nor `remuda/buckets`.

use std::io::Read;

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use flate2::{
    Compression,
    read::{DeflateDecoder, DeflateEncoder},
};
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use remuda_generic::__private::{Buckets, Handover};

use crate::election::{HANDOVER, holder};

const BUCKETS: &str = "remuda/buckets";
const LEADER: &str = "remuda/leader";
const LEAVING: &str = "remuda/leaving";

/// Buckets and the lead: what only one member may have at a time.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Claims {
    pub buckets: Buckets,
    pub lead: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Record {
    pub claims: Claims,
    pub is_leaving: bool,
    pub handover: Option<Handover>,
}

pub(super) fn has_ended(lease: &Lease) -> bool {
    holder(lease).is_none() && !lease.annotations().contains_key(BUCKETS)
}

/// Makes the Lease name nothing.
pub(super) fn end(lease: &mut Lease, handover: Option<&Handover>) {
    lease.spec.get_or_insert_default().holder_identity = Some(String::new());
    set(lease, BUCKETS, None);
    set(lease, LEADER, None);
    set(lease, LEAVING, None);
    set(lease, HANDOVER, handover.map(Handover::to_string));
}

pub(super) fn set(lease: &mut Lease, annotation: &str, value: Option<String>) {
    match value {
        Some(value) => lease.annotations_mut().insert(annotation.to_owned(), value),
        None => lease.annotations_mut().remove(annotation),
    };
}

impl Record {
    pub fn read(lease: &Lease) -> Self {
        let annotations = lease.annotations();
        let handover = annotations.get(HANDOVER).map(|text| Handover::parse(text));
        let absent = Self { claims: Claims::default(), is_leaving: true, handover };
        let layout = annotations.get(BUCKETS).and_then(|text| text.split_once(':'));
        let buckets = match layout.map(|(count, bitmap)| (count.parse::<usize>(), bitmap)) {
            _ if has_ended(lease) => return absent,
            Some((Ok(Buckets::COUNT), bitmap)) => decode(bitmap),
            // With another count it belongs to another group, which cannot work while ours holds the group's Lease.
            Some((Ok(_), _)) => return absent,
            _ => None,
        };
        // One that was damaged may mean anything, until its member writes it again.
        let lead = buckets.is_none() || annotations.contains_key(LEADER);
        let claims = Claims { buckets: buckets.unwrap_or_else(Buckets::all), lead };
        Self { claims, is_leaving: annotations.contains_key(LEAVING), ..absent }
    }

    pub fn write(&self, lease: &mut Lease) {
        set(lease, BUCKETS, Some(format!("{}:{}", Buckets::COUNT, encode(&self.claims.buckets))));
        set(lease, LEADER, self.claims.lead.then(|| "true".to_owned()));
        set(lease, LEAVING, self.is_leaving.then(|| "true".to_owned()));
        set(lease, HANDOVER, self.handover.as_ref().map(Handover::to_string));
    }
}

fn encode(buckets: &Buckets) -> String {
    let mut deflated = Vec::new();
    // Reading from memory does not fail, and an empty text would stand for every bucket.
    drop(DeflateEncoder::new(&*buckets.to_bitmap(), Compression::fast()).read_to_end(&mut deflated));
    STANDARD_NO_PAD.encode(deflated)
}

fn decode(text: &str) -> Option<Buckets> {
    let deflated = STANDARD_NO_PAD.decode(text).ok()?;
    let mut bitmap = Vec::new();
    DeflateDecoder::new(&*deflated).take(Buckets::COUNT as u64).read_to_end(&mut bitmap).ok()?;
    Buckets::from_bitmap(&bitmap)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lease_with(buckets: &str) -> Lease {
        let mut lease = Lease::default();
        set(&mut lease, BUCKETS, Some(buckets.to_owned()));
        lease
    }

    #[test]
    fn a_record_is_read_as_it_was_written_until_it_ends() {
        let claims = Claims { buckets: (0..Buckets::COUNT).step_by(97).collect(), lead: true };
        let handover = Some(Handover::parse("expired released 1f:7:5"));
        let record = Record { claims, is_leaving: false, handover };
        let mut lease = Lease::default();
        record.write(&mut lease);
        assert_eq!(Record::read(&lease), record);
        assert_eq!(lease.annotations()[HANDOVER], "expired released 1f:7:5");
        assert!(!has_ended(&lease));

        end(&mut lease, None);
        assert!(has_ended(&lease));
        assert_eq!(Record::read(&lease).claims, Claims::default());
    }

    #[test]
    fn a_damaged_record_names_everything_and_one_of_another_layout_nothing() {
        for damaged in ["", "32768:", "32768:AAAA", "many:AAAA"] {
            let everything = Claims { buckets: Buckets::all(), lead: true };
            assert_eq!(Record::read(&lease_with(damaged)).claims, everything, "{damaged}");
        }
        let foreign = Record::read(&lease_with("64:AAAA"));
        assert!(foreign.is_leaving && foreign.claims == Claims::default());
    }

    #[test]
    fn merged_handovers_know_only_what_both_do() {
        let mut handover = Handover::default();
        for text in ["released a:7:1 b:3:3", "expired", "released a:5:2 c:9:9"] {
            handover.merge(&Handover::parse(text));
        }
        assert_eq!(handover.to_string(), "expired released a:7:2");
        assert_eq!(Handover::parse("released a:7"), Handover::unknown());
    }
}
