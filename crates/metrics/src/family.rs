//! Makes and registers metrics.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use prometheus::{
    HistogramOpts, HistogramVec, IntGaugeVec, Opts, Registry,
    core::{Atomic, Collector, GenericCounterVec},
    process_collector::ProcessCollector,
    proto::MetricFamily,
};

#[derive(Clone, Debug)]
pub struct Description {
    pub name: String,
    pub kind: &'static str,
    pub labels: Vec<String>,
    pub help: String,
}

#[derive(Default)]
pub(crate) struct Families {
    registry: Registry,
    /// The registry tells only of families that have a sample.
    descriptions: Mutex<Vec<Description>>,
}

pub(crate) struct Namespace<'a> {
    families: &'a Families,
    prefix: &'static str,
}

impl Families {
    pub fn named(&self, prefix: &'static str) -> Namespace<'_> {
        Namespace { families: self, prefix }
    }

    pub fn gather(&self) -> Vec<MetricFamily> {
        self.registry.gather()
    }

    pub fn descriptions(&self) -> Vec<Description> {
        self.descriptions.lock().expect("nothing panics under this lock").clone()
    }
}

impl Namespace<'_> {
    pub fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> IntGaugeVec {
        self.register("gauge", IntGaugeVec::new(self.options(name, help), labels))
    }

    pub fn gauges(&self, name: &str, help: &str, labels: &[&str]) -> Gauges {
        Gauges { family: self.gauge(name, help, labels), shown: Arc::default() }
    }

    pub fn counter<P: Atomic + 'static>(&self, name: &str, help: &str, labels: &[&str]) -> GenericCounterVec<P> {
        self.register("counter", GenericCounterVec::new(self.options(name, help), labels))
    }

    pub fn histogram(&self, name: &str, help: &str, labels: &[&str], buckets: &[f64]) -> HistogramVec {
        let options = HistogramOpts::from(self.options(name, help)).buckets(buckets.into());
        self.register("histogram", HistogramVec::new(options, labels))
    }

    pub fn process(&self) {
        let collector = ProcessCollector::new(std::process::id() as i32, self.prefix);
        self.families.registry.register(Box::new(collector)).expect("the metric's name is unique");
    }

    fn options(&self, name: &str, help: &str) -> Opts {
        Opts::new(name, help).namespace(self.prefix)
    }

    fn register<M: Collector + Clone + 'static>(&self, kind: &'static str, metric: prometheus::Result<M>) -> M {
        let metric = metric.expect("the metric's name and labels are well-formed");
        self.families.registry.register(Box::new(metric.clone())).expect("the metric's name is unique");
        let described = metric.desc().into_iter().map(|it| Description {
            name: it.fq_name.clone(),
            kind,
            labels: it.variable_labels.clone(),
            help: it.help.clone(),
        });
        self.families.descriptions.lock().expect("nothing panics under this lock").extend(described);
        metric
    }
}

/// A family of gauges that is set as a whole, so that a series ends with what it describes.
#[derive(Clone)]
pub struct Gauges {
    family: IntGaugeVec,
    shown: Arc<Mutex<Vec<Vec<String>>>>,
}

impl Gauges {
    /// Samples with the same labels add up.
    pub fn show<L: AsRef<str>, const N: usize>(&self, samples: impl IntoIterator<Item = ([L; N], i64)>) {
        let mut sums = BTreeMap::<Vec<String>, i64>::new();
        for (labels, value) in samples {
            *sums.entry(labels.iter().map(|label| label.as_ref().into()).collect()).or_default() += value;
        }
        let mut shown = self.shown.lock().expect("nothing panics under this lock");
        // Resetting the family instead would let a scrape see it empty.
        for labels in shown.iter().filter(|labels| !sums.contains_key(*labels)) {
            let _ = self.family.remove_label_values(labels);
        }
        sums.iter().for_each(|(labels, value)| self.family.with_label_values(labels).set(*value));
        *shown = sums.into_keys().collect();
    }

    /// For a gauge without labels.
    pub fn set(&self, value: i64) {
        self.show::<&str, 0>([([], value)]);
    }
}
