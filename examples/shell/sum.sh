# shellcheck shell=sh
# Adds up 1 to 300, slowly. Saves after every 25 steps and on USR1, and resumes from the file in $1.
step=0 sum=0 wanted=
[ -z "$1" ] || read -r step sum < "$1"
trap 'wanted=yes' USR1
mkdir -p ck
while [ "$step" -lt 300 ]; do
    sleep 0.05
    step=$((step + 1))
    sum=$((sum + step))
    echo "step $step"
    if [ -n "$wanted" ] || [ $((step % 25)) = 0 ]; then
        wanted=
        echo "$step $sum" > ck/sum.tmp && mv ck/sum.tmp "ck/sum.$step"
    fi
done
echo "sum $sum"
