//! The map for what the controller looks up for every node or job in every pass.

/// It is several times as fast as the standard one, and a seeded simulation goes through it in the same order each time.
pub type QuickMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;
