//! The three-way merge of a keyed list, such as `containers` or `env`, item by item. Desired items take the desired
//! order, and items that other writers added keep their positions.
//!
//! Each change goes through `differs`, which records it for the report, or returns false if the user's options ignore it.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::{
    ListRule, Merge, Segment,
    path::ItemKey,
    shape::{MergeRule, Shape},
};

impl<'a> Merge<'a, '_> {
    /// Each desired item must have a key, and no two may have the same key.
    pub(super) fn list(
        &mut self,
        shape: &Shape,
        record: Option<&'a Value>,
        desired: &'a [Value],
        live: &mut Value,
    ) {
        let (MergeRule::List(rule, item_shape), Value::Array(live)) = (shape.rule, live) else { return };
        let keyed =
            |items: &'a [Value]| items.iter().filter_map(move |item| Some((ItemKey::of(rule, item)?, item)));
        let record = record.and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        // If several live items have one key, the first is kept. So compare with the first recorded one.
        let recorded: HashMap<_, _> = keyed(record).rev().collect();
        let wanted: Vec<_> = keyed(desired).collect();
        let ranks: HashMap<_, _> = wanted.iter().enumerate().map(|(rank, (key, _))| (key, rank)).collect();

        // Each item that stays, with its position among the desired items if it is one of them.
        let mut items: Vec<(Option<usize>, Value)> = Vec::new();
        let mut present = HashSet::new();
        for mut item in live.drain(..) {
            let Some(key) = ItemKey::of(rule, &item) else {
                items.push((None, item));
                continue;
            };
            let (rank, old) = (ranks.get(&key).copied(), recorded.get(&key).copied());
            self.path.push(Segment::Item(key));
            match rank.filter(|rank| present.insert(*rank)) {
                Some(rank) => {
                    if let (Value::Object(new), Value::Object(live)) = (wanted[rank].1, &mut item) {
                        self.map(item_shape, old.and_then(Value::as_object), new, live);
                    }
                    items.push((Some(rank), item));
                }
                None => {
                    let unwanted = rank.is_some() || old.is_some() || takes_our_name(rule, &item, desired);
                    if !(unwanted && self.differs(old, None, Some(&item))) {
                        items.push((None, item));
                    }
                }
            }
            self.path.pop();
        }

        let order: Vec<_> = items.iter().filter_map(|(rank, _)| *rank).collect();
        if !order.is_sorted() && !matches!(rule, ListRule::ByValue | ListRule::ByField("uid")) {
            let found = order.iter().map(|rank| &*wanted[*rank].0.text).collect();
            let [old, new] = [record, desired].map(|items| keyed(items).map(|(key, _)| key.text).collect());
            if self.differs(Some(&old), Some(&new), Some(&found)) {
                sort_ranked(&mut items);
            }
        }

        for (rank, (key, item)) in wanted.iter().enumerate().filter(|(rank, _)| !present.contains(rank)) {
            self.path.push(Segment::Item(key.clone()));
            if self.differs(recorded.get(key).copied(), Some(item), None) {
                let next = items.iter().position(|(other, _)| other.is_some_and(|other| other > rank));
                items.insert(next.unwrap_or(items.len()), (Some(rank), (*item).clone()));
            }
            self.path.pop();
        }
        live.extend(items.into_iter().map(|(_, item)| item));
    }
}

/// Whether a live port has a desired port's name. Names are unique, so it is that port with a changed number.
fn takes_our_name(rule: ListRule, item: &Value, desired: &[Value]) -> bool {
    let named = |port: &Value| port["name"] == item["name"];
    match rule {
        // A Service may leave out the name only if it has a single port.
        ListRule::ByPort("port") => desired.iter().any(named),
        ListRule::ByPort(_) => !item["name"].is_null() && desired.iter().any(named),
        _ => false,
    }
}

/// Sorts the desired items among the positions that they occupy, and moves no other item.
fn sort_ranked(items: &mut [(Option<usize>, Value)]) {
    let mut places: Vec<_> = items.iter_mut().filter(|(rank, _)| rank.is_some()).collect();
    let mut ranked: Vec<_> = places.iter_mut().map(|place| std::mem::take(*place)).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    for (place, item) in places.into_iter().zip(ranked) {
        *place = item;
    }
}
