//! Launches EC2 instances from Karpenter's EC2NodeClasses.
