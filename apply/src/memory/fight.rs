//! Notices a writer that keeps undoing our repairs of one child.

use std::time::Duration;

use tokio::time::Instant;

/// So many repairs in a row are made at once.
const FREE_REPAIRS: u32 = 10;
/// A repair that lasts this long ends the row. It is also the longest wait.
const PEACE: Duration = Duration::from_secs(60);

/// A row of repairs towards one desired value.
#[derive(Debug, Clone)]
pub(crate) struct Fight {
    repairs: u32,
    last_repair: Instant,
    /// The last repair is known to have been undone early, however long we have waited since.
    undone: bool,
}

impl Fight {
    pub fn new() -> Self {
        Self { repairs: 0, last_repair: Instant::now(), undone: false }
    }

    /// How long a repair that is due now has to wait.
    pub fn wait(&mut self) -> Option<Duration> {
        let since = self.last_repair.elapsed();
        if !self.undone && since >= PEACE {
            self.repairs = 0;
        }
        self.undone = true;
        let excess = self.repairs.checked_sub(FREE_REPAIRS)?;
        Duration::from_secs(1 << excess.min(6)).min(PEACE).checked_sub(since).filter(|wait| !wait.is_zero())
    }

    pub fn repaired(&mut self) {
        *self = Self { repairs: self.repairs.saturating_add(1), ..Self::new() };
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn waits_grow_while_each_repair_is_undone_and_end_with_the_fight() {
        let mut fight = Fight::new();
        let mut waits = Vec::new();
        for _ in 0..18 {
            let wait = fight.wait().unwrap_or_default();
            advance(wait).await;
            assert_eq!(fight.wait(), None);
            fight.repaired();
            waits.push(wait.as_secs());
        }
        assert_eq!(waits[9..], [0, 1, 2, 4, 8, 16, 32, 60, 60]);
        advance(PEACE).await;
        assert_eq!(fight.wait(), None);
        fight.repaired();
        assert_eq!(fight.wait(), None);
    }
}
