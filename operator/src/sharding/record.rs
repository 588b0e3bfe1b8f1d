//! Reads and writes the annotations of a shard's own Lease. Every later release must be able to read this format.
//!
//! | Annotation | Holds |
//! |---|---|
//! | `remuda/buckets` | The number of buckets, a colon, and the bitmap of the claimed buckets, deflated and in base64. |
//! | `remuda/leader` | `true` if the member claims leadership. |
//! | `remuda/leaving` | `true` if the member wants no buckets. |
//! | `remuda/handover` | What the next owners of the buckets that the member gave up lately must catch up with. |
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

use crate::lease::fields::{HANDOVER, holder};

const BUCKETS: &str = "remuda/buckets";
const LEADER: &str = "remuda/leader";
const LEAVING: &str = "remuda/leaving";

/// Buckets and leadership, each of which only one member may have at a time.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Claims {
    pub buckets: Buckets,
    pub leadership: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Record {
    pub claims: Claims,
    pub is_leaving: bool,
    pub handover: Option<Handover>,
}

/// The last bitmap that was written, with its text. Most writes only renew, and then it need not be deflated again.
pub(super) type BitmapCache = Option<(Buckets, String)>;

pub(super) fn has_ended(lease: &Lease) -> bool {
    holder(lease).is_none() && !lease.annotations().contains_key(BUCKETS)
}

/// Ends the Lease, so that it claims nothing.
pub(super) fn end(lease: &mut Lease, handover: &Handover) {
    lease.spec.get_or_insert_default().holder_identity = Some(String::new());
    lease.annotations_mut().retain(|name, _| ![BUCKETS, LEADER, LEAVING].contains(&name.as_str()));
    set_annotation(lease, HANDOVER, Some(handover.to_string()));
}

pub(super) fn set_annotation(lease: &mut Lease, annotation: &str, value: Option<String>) {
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
            // A member with another bucket count is in another group, which cannot work while this group holds the Lease.
            Some((Ok(_), _)) => return absent,
            _ => None,
        };
        // A damaged bitmap may mean anything, so it claims everything until its member writes it again.
        let leadership = buckets.is_none() || annotations.contains_key(LEADER);
        let claims = Claims { buckets: buckets.unwrap_or_else(Buckets::all), leadership };
        Self { claims, is_leaving: annotations.contains_key(LEAVING), ..absent }
    }

    pub fn write(&self, lease: &mut Lease, cache: &mut BitmapCache) {
        let buckets = &self.claims.buckets;
        cache.take_if(|(encoded, _)| encoded != buckets);
        let (_, bitmap) = cache.get_or_insert_with(|| (buckets.clone(), encode(buckets)));
        set_annotation(lease, BUCKETS, Some(format!("{}:{bitmap}", Buckets::COUNT)));
        set_annotation(lease, LEADER, self.claims.leadership.then(|| "true".to_owned()));
        set_annotation(lease, LEAVING, self.is_leaving.then(|| "true".to_owned()));
        set_annotation(lease, HANDOVER, self.handover.as_ref().map(Handover::to_string));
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
        set_annotation(&mut lease, BUCKETS, Some(buckets.to_owned()));
        lease
    }

    #[test]
    fn a_record_is_read_as_it_was_written_until_it_ends() {
        let claims = Claims { buckets: (0..Buckets::COUNT).step_by(97).collect(), leadership: true };
        let handover = Some(Handover::parse("expired released 1f:7:5"));
        let record = Record { claims, is_leaving: false, handover };
        let mut lease = Lease::default();
        record.write(&mut lease, &mut None);
        assert_eq!(Record::read(&lease), record);
        assert_eq!(lease.annotations()[HANDOVER], "expired released 1f:7:5");
        assert!(!has_ended(&lease));

        end(&mut lease, &Handover::default());
        assert!(has_ended(&lease));
        assert_eq!(Record::read(&lease).claims, Claims::default());
    }

    #[test]
    fn a_damaged_record_names_everything_and_one_of_another_layout_nothing() {
        for damaged in ["", "32768:", "32768:AAAA", "many:AAAA"] {
            let everything = Claims { buckets: Buckets::all(), leadership: true };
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
