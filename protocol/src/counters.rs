//! The raw values that an agent reads.
//!
//! A counter's position is its number in a frame, and its word is its column in history: add at the end, and
//! change neither.

use std::marker::PhantomData;

use crate::text::word_enum;

word_enum! {
    ProcessCounter {
        /// User and system time of all its threads.
        CpuMicros = "cpu_micros",
        /// CPU time of the children that it has reaped.
        ChildCpuMicros = "child_cpu_micros",
        /// Time that its threads were ready to run and had no CPU.
        WaitMicros = "wait_micros",
        AnonBytes = "anon_bytes",
        RssBytes = "rss_bytes",
        SharedBytes = "shared_bytes",
        SwapBytes = "swap_bytes",
        MinorFaults = "minor_faults",
        MajorFaults = "major_faults",
        /// From storage. Like the next three, it includes reaped children.
        ReadBytes = "read_bytes",
        WriteBytes = "write_bytes",
        /// Through read(2) and its kin, cached or not.
        ReadChars = "read_chars",
        WriteChars = "write_chars",
        VoluntarySwitches = "voluntary_switches",
        InvoluntarySwitches = "involuntary_switches",
        Threads = "threads",
        LastCpu = "last_cpu",
        /// Threads in uninterruptible sleep, which is nearly always a wait for storage.
        BlockedThreads = "blocked_threads",

        /// Names the cgroup that sets its tightest CPU quota. This and the next four are absent where there is none.
        CpuGroup = "cpu_group",
        /// What that cgroup may use in a second.
        CpuQuotaMicros = "cpu_quota_micros",
        QuotaPeriods = "quota_periods",
        ThrottledPeriods = "throttled_periods",
        /// Summed over CPUs.
        ThrottledMicros = "throttled_micros",

        /// Names the cgroup that sets its tightest memory limit. This and the next four are absent where there is none.
        MemoryGroup = "memory_group",
        GroupLimitBytes = "group_limit_bytes",
        GroupUsedBytes = "group_used_bytes",
        /// Anonymous and shared memory.
        GroupHeldBytes = "group_held_bytes",
        /// What was evicted and had to be read again.
        GroupRefaultBytes = "group_refault_bytes",

        /// Through all interfaces of its network namespace, in both directions.
        LinkBytes = "link_bytes",
        /// Through its TCP sockets.
        SocketSentBytes = "socket_sent_bytes",
        SocketReceivedBytes = "socket_received_bytes",
        /// Written to its TCP and UDP sockets, and not yet gone.
        SocketQueuedBytes = "socket_queued_bytes",
        /// Of its busiest TCP socket.
        RoundTripMicros = "round_trip_micros",

        /// The same for the ranks of one parallel launch, on every node.
        World = "world",
        /// Profile samples that fell in the application's code.
        WorkTicks = "work_ticks",
        /// Those that fell in a communication library or, for a process that has one, in the kernel.
        WaitTicks = "wait_ticks",
        /// Bit n says that one of its threads may run on CPU n, or n + 64, and so on.
        AllowedCpus = "allowed_cpus",

        /// Bit n says that it uses the card with index n.
        Gpus = "gpus",
        /// Summed over its cards, like the next.
        GpuMemoryBytes = "gpu_memory_bytes",
        GpuBusyPercent = "gpu_busy_percent",

        /// Open files, of a job's process. The limit is absent while there are few.
        Descriptors = "descriptors",
        DescriptorLimit = "descriptor_limit",
        /// The tighter of its own limit on processes and threads, and its cgroups'.
        ThreadLimit = "thread_limit",

        /// This and the next six are its runner's word on a job, and stand on the job's first process. See `JobFacts`.
        LongestPauseMicros = "longest_pause_micros",
        FatalPauseMicros = "fatal_pause_micros",
        StillMicros = "still_micros",
        UsualPeakBytes = "usual_peak_bytes",
        FreeBytes = "free_bytes",
        FreeInodes = "free_inodes",
        KnownPhases = "known_phases",
        /// Of a job's process, like the next. The kernel counts these in ticks, so they add up to `cpu_micros` only roughly.
        CpuUserMicros = "cpu_user_micros",
        CpuSystemMicros = "cpu_system_micros",
        /// The real one, which a set-uid program keeps.
        Uid = "uid",
        /// These three spell the name of its cgroup's unit. See `cgroup_unit`.
        UnitStart = "unit_start",
        UnitMiddle = "unit_middle",
        UnitEnd = "unit_end",
    }
}

word_enum! {
    NodeCounter {
        Cpus = "cpus",
        CpuUserMicros = "cpu_user_micros",
        /// Includes interrupts.
        CpuSystemMicros = "cpu_system_micros",
        CpuIdleMicros = "cpu_idle_micros",
        CpuIowaitMicros = "cpu_iowait_micros",
        CpuStealMicros = "cpu_steal_micros",
        ContextSwitches = "context_switches",
        Forks = "forks",
        /// Includes the thread that read it.
        Runnable = "runnable",
        Blocked = "blocked",
        MemoryTotalBytes = "memory_total_bytes",
        MemoryAvailableBytes = "memory_available_bytes",
        AnonBytes = "anon_bytes",
        CachedBytes = "cached_bytes",
        DirtyBytes = "dirty_bytes",
        SwapTotalBytes = "swap_total_bytes",
        SwapFreeBytes = "swap_free_bytes",
        PressureCpuSomeMicros = "pressure_cpu_some_micros",
        PressureMemorySomeMicros = "pressure_memory_some_micros",
        PressureMemoryFullMicros = "pressure_memory_full_micros",
        PressureIoSomeMicros = "pressure_io_some_micros",
        PressureIoFullMicros = "pressure_io_full_micros",
        DiskReadBytes = "disk_read_bytes",
        DiskWriteBytes = "disk_write_bytes",
        DiskOperations = "disk_operations",
        DiskBusyMicros = "disk_busy_micros",
        NetworkReceiveBytes = "network_receive_bytes",
        NetworkTransmitBytes = "network_transmit_bytes",
        NetworkPackets = "network_packets",
        /// Errors and drops, in both directions.
        NetworkFaults = "network_faults",
        /// What was evicted and had to be read again, from files or from swap.
        RefaultBytes = "refault_bytes",
        MajorFaults = "major_faults",
        /// Absent unless the sample has every process that the sampler can see.
        Processes = "processes",
        /// Since the agent started. It does not wrap.
        EnergyMicrojoules = "energy_microjoules",
        /// The `EnergySource` of its latest rise.
        EnergySource = "energy_source",
        /// As the operator gives it, or else the least that the node has drawn while it was calm.
        IdleMilliwatts = "idle_milliwatts",
    }
}

word_enum! {
    GpuCounter {
        /// NVML's, which may change when the node boots.
        Index = "index",
        /// 1 once the driver cannot reach it.
        Lost = "lost",
        BusyPercent = "busy_percent",
        MemoryUsedBytes = "memory_used_bytes",
        MemoryTotalBytes = "memory_total_bytes",
        TemperatureCelsius = "temperature_celsius",
        PowerMilliwatts = "power_milliwatts",
        /// NVML's mask of the reasons for which its clocks are held down.
        ThrottleReasons = "throttle_reasons",
        /// Since the driver was loaded, like the next.
        EccCorrected = "ecc_corrected",
        EccUncorrected = "ecc_uncorrected",
        /// Absent where the card does not say who uses it.
        Processes = "processes",
        /// Since sampling began, like the next.
        ApplicationXids = "application_xids",
        HardwareXids = "hardware_xids",
        /// Of the latest fault. One Xid sets off others, so the first says most.
        FirstXid = "first_xid",
        LastXid = "last_xid",
        /// Since its last hardware Xid or uncorrected ECC error.
        FaultAgeMicros = "fault_age_micros",
        /// The first Xid of that fault after which no job could save from it.
        FatalXid = "fatal_xid",
        /// Since the driver was loaded. Cards from before Volta have none.
        EnergyMillijoules = "energy_millijoules",
    }
}

impl From<GpuCounter> for usize {
    fn from(counter: GpuCounter) -> usize {
        counter as usize
    }
}

impl From<ProcessCounter> for usize {
    fn from(counter: ProcessCounter) -> usize {
        counter as usize
    }
}

impl From<NodeCounter> for usize {
    fn from(counter: NodeCounter) -> usize {
        counter as usize
    }
}

pub type ProcessCounters = Counters<ProcessCounter, { ProcessCounter::ALL.len() }>;
pub type GpuCounters = Counters<GpuCounter, { GpuCounter::ALL.len() }>;
pub type NodeCounters = Counters<NodeCounter, { NodeCounter::ALL.len() }>;

/// A value, or unknown, for each counter of type `C`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counters<C, const N: usize> {
    known: u64,
    /// Zero where unknown, so that equal knowledge compares equal.
    values: [u64; N],
    counter: PhantomData<C>,
}

impl<C, const N: usize> Default for Counters<C, N> {
    fn default() -> Self {
        Self { known: 0, values: [0; N], counter: PhantomData }
    }
}

impl<C: Copy + Into<usize>, const N: usize> Counters<C, N> {
    pub fn get(&self, counter: C) -> Option<u64> {
        self.at(counter.into())
    }

    pub fn set(&mut self, counter: C, value: Option<u64>) {
        self.set_at(counter.into(), value);
    }

    /// How far a counter rose since `before`. Unknown if either value is, or if it was reset.
    pub fn rise(&self, before: &Self, counter: C) -> Option<u64> {
        self.get(counter)?.checked_sub(before.get(counter)?)
    }

    /// Takes over all that `other` knows.
    pub fn merge(&mut self, other: &Self) {
        (0..N).for_each(|index| self.set_at(index, other.at(index).or(self.at(index))));
    }

    /// Bit n says that counter n is.
    pub fn known(&self) -> u64 {
        self.known
    }

    pub(crate) fn at(&self, index: usize) -> Option<u64> {
        (self.known >> index & 1 == 1).then(|| self.values[index])
    }

    /// A counter from a newer release is passed over.
    pub(crate) fn set_at(&mut self, index: usize, value: Option<u64>) {
        if let Some(slot) = self.values.get_mut(index) {
            *slot = value.unwrap_or(0);
            self.known = self.known & !(1 << index) | u64::from(value.is_some()) << index;
        }
    }
}

impl<C: Copy + Into<usize>, const N: usize> FromIterator<(C, u64)> for Counters<C, N> {
    fn from_iter<I: IntoIterator<Item = (C, u64)>>(values: I) -> Self {
        let mut counters = Self::default();
        for (counter, value) in values {
            counters.values[counter.into()] = value;
            counters.known |= 1 << counter.into();
        }
        counters
    }
}
