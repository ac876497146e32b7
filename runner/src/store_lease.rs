//! A submitted job's hold on the store, which its runner's threads share.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};

use relume_store::fence::{Fence, FenceError, StoredSet};
use relume_store::{Replica, Store};

pub struct StoreLease {
    pub store: Store,
    pub placement: u32,
    /// Held while the store is being asked.
    pub fence: Mutex<Fence<Replica>>,
    /// As of the last commit, for a thread that must not wait for the store.
    sets: Mutex<Vec<StoredSet>>,
    /// The set that the current attempt resumed from, or is about to.
    in_use: Mutex<Option<String>>,
    copying: Mutex<()>,
    is_closing: AtomicBool,
}

impl StoreLease {
    pub fn new(store: Store, placement: u32, fence: Fence<Replica>) -> Self {
        Self {
            sets: Mutex::new(fence.state().sets.clone()),
            fence: Mutex::new(fence),
            store,
            placement,
            in_use: Mutex::default(),
            copying: Mutex::default(),
            is_closing: AtomicBool::new(false),
        }
    }

    /// Oldest first.
    pub fn sets(&self) -> Vec<StoredSet> {
        crate::lock(&self.sets).clone()
    }

    pub fn set_in_use(&self, name: Option<&str>) {
        *crate::lock(&self.in_use) = name.map(String::from);
    }

    /// Puts the set in the log, and then deletes those that have left it.
    pub fn commit(&self, set: &StoredSet) -> Result<(), FenceError> {
        let in_use = crate::lock(&self.in_use).clone();
        let mut fence = crate::lock(&self.fence);
        fence.commit(set, in_use.as_deref())?;
        let kept = fence.state().sets.clone();
        drop(fence);
        crate::lock(&self.sets).clone_from(&kept);
        self.store.prune(self.placement, &kept);
        Ok(())
    }

    /// Held for the length of a copy.
    pub fn begin_copy(&self) -> MutexGuard<'_, ()> {
        crate::lock(&self.copying)
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing.load(Ordering::Relaxed)
    }

    /// Calls off a long copy, and waits until it has been cleared away.
    pub fn close(&self) {
        self.is_closing.store(true, Ordering::Relaxed);
        drop(self.begin_copy());
    }
}
