//! Whether one more VM may be made, and where.

use std::fmt;

use chrono::{DateTime, Utc};

use crate::{Builder, Placement, Policy, Removal, Shortage, State, Supply};

/// What keeps the pool from growing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hold {
    Limit(u32),
    GrowthRate(u32),
    /// Its image and zones have yet to be looked up.
    Surveying,
    Unusable(String),
    BootsFailing(String),
    NoVm(String),
}

impl Hold {
    /// As opposed to a bound that the operator chose.
    pub fn is_fault(&self) -> bool {
        !matches!(self, Self::Limit(_) | Self::GrowthRate(_))
    }
}

impl fmt::Display for Hold {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Limit(limit) => write!(formatter, "the pool is at its limit of {limit}"),
            Self::GrowthRate(rate) => write!(formatter, "MaxGrowthRate allows only {rate} to boot at once"),
            Self::Surveying => write!(formatter, "no VM can be made: its image has not been checked yet"),
            Self::Unusable(cause) => write!(formatter, "no VM can be made: {cause}"),
            Self::BootsFailing(cause) => write!(formatter, "builders keep failing to boot: {cause}"),
            Self::NoVm(cause) => write!(formatter, "Compute Engine gives no VM: {cause}"),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct InPlacement {
    /// Quota is charged until a VM is gone.
    existing: u32,
    ordered: u32,
    booting: u32,
}

/// A count of builders against every bound. A size is its place in the policy's `sizes`.
#[derive(Clone)]
pub(crate) struct Capacity<'a> {
    policy: &'a Policy,
    supply: &'a Supply,
    now: DateTime<Utc>,
    /// The standard twins of a Spot pool's placements, if it may fall back on them.
    on_demand: &'a [Placement],
    total: u32,
    booting: u32,
    standard: u32,
    stalled: bool,
    placements: Vec<(&'a Placement, InPlacement)>,
}

impl<'a> Capacity<'a> {
    pub fn new(policy: &'a Policy, on_demand: &'a [Placement], supply: &'a Supply, now: DateTime<Utc>) -> Self {
        let placements = Vec::new();
        Self { policy, supply, now, on_demand, total: 0, booting: 0, standard: 0, stalled: false, placements }
    }

    pub fn add(&mut self, placement: &'a Placement, state: State) {
        let counted = state != State::Deleting(Removal::Accepted);
        self.total += u32::from(counted);
        self.standard += u32::from(counted && !placement.spot);
        self.booting += u32::from(state.is_new());
        self.stalled |= state == State::Ordered { stalled: true };
        let here = self.at_mut(placement);
        here.existing += 1;
        here.booting += u32::from(state.is_new());
        here.ordered += u32::from(matches!(state, State::Ordered { .. }));
    }

    /// Takes back the `add` of a builder that is not being deleted.
    pub fn remove(&mut self, builder: &Builder<'a>) {
        self.total -= 1;
        self.standard -= u32::from(!builder.placement.spot);
        self.booting -= u32::from(builder.state.is_new());
        let here = self.at_mut(builder.placement);
        (here.existing, here.booting) = (here.existing - 1, here.booting - u32::from(builder.state.is_new()));
    }

    pub fn without(&self, builder: &Builder<'a>) -> Self {
        let mut rest = self.clone();
        rest.remove(builder);
        rest
    }

    pub fn is_growing(&self, size: usize) -> bool {
        self.placements.iter().any(|(placement, here)| here.booting > 0 && self.policy.size_of(placement) == Some(size))
    }

    pub fn is_stalled(&self) -> bool {
        self.stalled
    }

    pub fn over_limit(&self) -> u32 {
        self.policy.limit.map_or(0, |limit| self.total.saturating_sub(limit))
    }

    pub fn is_held_by_limit(&self) -> bool {
        matches!(self.bounds(), Err(Hold::Limit(_)))
    }

    /// Where the next VM goes, if one may be made.
    pub fn next(&self, size: usize) -> Option<&'a Placement> {
        self.bounds().ok()?;
        if self.failing_boots(size).is_some_and(|(_, pause_over)| !pause_over || self.is_growing(size)) {
            return None;
        }
        let (preferred, fallback) = (self.policy.placements.iter(), self.fallback().iter());
        let order = match self.supply.in_storm(self.now) {
            true => fallback.chain(preferred),
            false => preferred.chain(fallback),
        };
        let mut order = self.of_size(order, size);
        let last_resort = order.clone().all(|placement| self.vacancies(placement) == 0);
        order.find(|placement| self.vacancies(placement) > 0 || self.may_try(placement, last_resort))
    }

    /// How many VMs can be counted on, which is how many jobs may be taken in advance of them.
    pub fn dependable(&self, size: usize) -> Result<u32, Hold> {
        if let Some(fault) = self.fault(size) {
            return Err(fault);
        }
        let bounds = self.bounds()?;
        Ok(self.on_offer(size)?.min(bounds))
    }

    /// Why no VM can be counted on even if the operator's bounds have room.
    pub fn shortage(&self, size: usize) -> Option<Hold> {
        self.fault(size).or_else(|| self.on_offer(size).err())
    }

    /// Trouble that makes even the builders under way doubtful.
    pub fn fault(&self, size: usize) -> Option<Hold> {
        let failing = self.failing_boots(size).map(|(cause, _)| Hold::BootsFailing(cause.into()));
        failing.or_else(|| self.stalled.then(|| Hold::NoVm("its API is refusing or not answering calls".into())))
    }

    pub fn is_proven(&self, placement: &Placement) -> bool {
        self.supply.block(placement).is_none_or(|block| match block.refusal {
            Shortage::OverQuota { fits } => self.at(placement).existing <= fits,
            Shortage::SoldOut | Shortage::Rejected => false,
        })
    }

    /// Whether the pool's own kind of VM is available, so that standard stand-ins can go.
    pub fn spot_is_back(&self, size: usize) -> bool {
        !self.supply.in_storm(self.now) && self.sum(&self.policy.placements, size) > 0
    }

    pub fn spot_is_worth_a_try(&self, size: usize) -> bool {
        !self.supply.in_storm(self.now)
            && self.of_size(self.policy.placements.iter(), size).any(|placement| self.may_try(placement, false))
    }

    fn on_offer(&self, size: usize) -> Result<u32, Hold> {
        let fallback = self.sum(self.fallback(), size).min(self.policy.on_demand_limit.saturating_sub(self.standard));
        match self.sum(&self.policy.placements, size).saturating_add(fallback) {
            0 => Err(self.refusals(size)),
            vacancies => Ok(vacancies),
        }
    }

    fn failing_boots(&self, size: usize) -> Option<(&str, bool)> {
        self.supply.failing_boots(&self.policy.sizes.all()[size].name, self.now)
    }

    fn of_size<I: Iterator<Item = &'a Placement> + Clone>(
        &self,
        placements: I,
        size: usize,
    ) -> impl Iterator<Item = &'a Placement> + Clone + use<'a, I> {
        let policy = self.policy;
        placements.filter(move |placement| policy.size_of(placement) == Some(size))
    }

    fn bounds(&self) -> Result<u32, Hold> {
        if let Some(hold) = &self.supply.unusable {
            return Err(hold.clone());
        }
        let left = |bound: Option<u32>, used: u32, hold: fn(u32) -> Hold| match bound {
            Some(bound) if used >= bound => Err(hold(bound)),
            Some(bound) => Ok(bound - used),
            None => Ok(u32::MAX),
        };
        let below_limit = left(self.policy.limit, self.total, Hold::Limit)?;
        Ok(below_limit.min(left(self.policy.max_growth_rate, self.booting, Hold::GrowthRate)?))
    }

    fn fallback(&self) -> &'a [Placement] {
        if self.standard < self.policy.on_demand_limit { self.on_demand } else { &[] }
    }

    fn at(&self, placement: &Placement) -> InPlacement {
        self.placements.iter().find(|(known, _)| *known == placement).map(|(_, count)| *count).unwrap_or_default()
    }

    fn at_mut(&mut self, placement: &'a Placement) -> &mut InPlacement {
        let slot = self.placements.iter().position(|(known, _)| *known == placement).unwrap_or_else(|| {
            self.placements.push((placement, InPlacement::default()));
            self.placements.len() - 1
        });
        &mut self.placements[slot].1
    }

    fn vacancies(&self, placement: &Placement) -> u32 {
        match self.supply.block(placement).map(|block| block.refusal) {
            None => u32::MAX,
            Some(Shortage::OverQuota { fits }) => fits.saturating_sub(self.at(placement).existing),
            Some(Shortage::SoldOut | Shortage::Rejected) => 0,
        }
    }

    fn sum(&self, placements: &'a [Placement], size: usize) -> u32 {
        self.of_size(placements.iter(), size).map(|placement| self.vacancies(placement)).fold(0, u32::saturating_add)
    }

    /// A placement that refused gets one order at a time.
    fn may_try(&self, placement: &Placement, last_resort: bool) -> bool {
        self.at(placement).ordered == 0
            && self.supply.block(placement).is_some_and(|block| block.is_due(self.now, last_resort))
    }

    /// Placements that were refused in the same words are listed together.
    fn refusals(&self, size: usize) -> Hold {
        let mut causes: Vec<(&str, Vec<String>)> = Vec::new();
        for placement in self.of_size(self.policy.placements.iter().chain(self.fallback()), size) {
            let Some(block) = self.supply.block(placement) else { continue };
            match causes.iter_mut().find(|(cause, _)| *cause == block.cause) {
                Some((_, placements)) => placements.push(placement.to_string()),
                None => causes.push((&block.cause, vec![placement.to_string()])),
            }
        }
        let causes = causes.iter().map(|(cause, placements)| format!("{}: {cause}", placements.join(", ")));
        Hold::NoVm(Vec::from_iter(causes).join("; "))
    }
}
